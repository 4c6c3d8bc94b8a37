"""Detects agents that compete, whose rewards would cancel in a team reward.

Two agents are rivals if their rewards, or their episode returns, correlate below `MIN_CORRELATION`, and in some step or episode
one's is positive while the other's is negative. Without the second condition, agents that take turns to earn would be rivals.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from decentralised_ppo.errors import Stop

MIN_CORRELATION = -0.5
# The size of a window. The steps of an episode are not independent, so a chance correlation depends on the episode count.
MIN_EPISODES, MIN_TIMESTEPS, MAX_TIMESTEPS = 100, 2000, 100_000
MIN_RELATIVE_STD = 1e-5  # less variation than this is rounding error


def compute_correlations(samples: Tensor) -> Tensor:
    """[n, A] to [A, A], with 0 for an agent whose samples are constant."""
    varies = samples.std(0) > MIN_RELATIVE_STD * samples.abs().amax(0)
    return torch.where(varies & varies[:, None], samples.T.corrcoef(), 0)


class RivalryDetector:
    """Checks play in disjoint windows, so that earlier cooperation does not dilute a rivalry that agents learn later."""

    def __init__(self, algorithm: str, env_id: str, agents: Sequence[str]) -> None:
        self.algorithm, self.env_id, self.agents = algorithm, env_id, list(agents)
        self.partial_returns = torch.zeros(())  # [B, A], of the episodes in progress
        self.clear_window()

    def clear_window(self) -> None:
        self.rewards, self.returns = (torch.zeros(0, len(self.agents), dtype=torch.float64) for _ in range(2))

    def add_steps(self, rewards: Tensor, done: Tensor) -> None:
        """Add `rewards` [T, B, A] to the window, with the returns of the episodes that end where `done` [T, B] is true."""
        rewards, returns = rewards.cpu().double(), [self.returns]
        for step_rewards, step_done in zip(rewards, done.cpu()):
            totals = self.partial_returns + step_rewards
            returns.append(totals[step_done])
            self.partial_returns = totals * ~step_done[:, None]
        self.rewards, self.returns = torch.cat([self.rewards, rewards.flatten(0, 1)]), torch.cat(returns)

    def find_opposite_signs(self) -> Tensor:
        """[A, A] bool: in some step or episode of the window, the row's agent gained and the column's lost."""
        samples = torch.cat([self.rewards, self.returns])
        return (samples > 0).float().T @ (samples < 0).float() > 0

    def check_window(self, phase: str) -> None:
        """Raise `Stop` if two agents are rivals in the window. `phase` names its play in the message."""
        has_opposite_signs = self.find_opposite_signs()
        for name, samples in (("rewards", self.rewards), ("returns", self.returns)):
            if len(samples) < MIN_EPISODES:
                continue
            correlations = compute_correlations(samples) * has_opposite_signs
            if correlations.min() < MIN_CORRELATION:
                winner, loser = (self.agents[index] for index in divmod(int(correlations.argmin()), len(self.agents)))
                raise Stop(
                    f"{self.algorithm} learns from one team reward, so it needs a cooperative game, but in {self.env_id} "
                    f"{winner} gains as {loser} loses (in {phase} their {name} correlate at {correlations.min():.2f}); "
                    "use MAPPO or DQN, or give --allow-rivalry to maximise the agents' mean reward"
                )

    def check_rollout(self, rewards: Tensor, done: Tensor) -> None:
        """Add a rollout of training, and check the window if it is full. A window begins with rewards of opposite signs."""
        is_new_window = not len(self.rewards)
        self.add_steps(rewards, done)
        if is_new_window and not self.find_opposite_signs().any():
            self.clear_window()
        elif len(self.rewards) >= (MIN_TIMESTEPS if len(self.returns) >= MIN_EPISODES else MAX_TIMESTEPS):
            self.check_window("training")
            self.clear_window()
