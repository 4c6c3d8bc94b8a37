"""The window of a run's final metrics, shared by reports and TensorBoard."""

MAX_FINAL_EPISODES = 1000


def count_final_episodes(episode_count: int) -> int:
    """Return 10% of `episode_count`, clamped to the range from 1 to `MAX_FINAL_EPISODES`."""
    return min(MAX_FINAL_EPISODES, max(1, episode_count // 10))
