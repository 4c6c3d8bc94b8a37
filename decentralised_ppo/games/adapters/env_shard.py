"""The environments of one process."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from decentralised_ppo.errors import Stop, get_first_line, logger
from decentralised_ppo.games.adapters.episode_replay import ReplayableEnv
from decentralised_ppo.games.interface import GameSpec, Step
from decentralised_ppo.games.provenance import EnvModules

SHORT_CLOSE_TIMEOUT_SECONDS = 0.5  # once one `close` has timed out, the others are likely to


def join_steps(steps: Sequence[Step], combine: Callable[[Any], Any]) -> Step:
    """`Step.join` for `steps` of which only some have a `cut`."""
    if any(step.cut is not None for step in steps):
        steps = [
            step._replace(cut=np.zeros_like(step.keep), last_frames=step.frames, last_state=step.state)
            if step.cut is None
            else step
            for step in steps
        ]
    return Step.join(steps, combine)


class EnvShard:
    """A slice of the N environments. Each method takes one input for each, and uses NumPy arrays, which are cheap to send."""

    def __init__(self, spec: GameSpec, modules: EnvModules, declared_agents: Sequence[Any] = ()) -> None:
        self.spec, self.modules, self.declared_agents = spec, modules, declared_agents
        self.on_progress: Callable[[], None] = lambda: None
        self.envs: list[ReplayableEnv] = []
        self.metrics: list[dict[str, float]] = []  # of the episodes that the current step has ended
        self.close_timeout_seconds: float | None = None

    def open_env(self, seed: int) -> ReplayableEnv:
        self.envs.append(ReplayableEnv(self.spec, seed, self.modules))
        self.envs[-1].wrapper.declared_agents = self.declared_agents
        self.on_progress()
        return self.envs[-1]

    def reset(self, seeds: Sequence[int]) -> Step:
        """Construct a new environment for each seed, so that no state is left from earlier episodes."""
        self.close()
        for seed in seeds:
            self.open_env(seed)
        return self.stack_steps([env.reset() for env in self.envs])

    def step(self, actions: Sequence[Any]) -> tuple[Step, list[dict[str, float]]]:
        """Return the step, and the metrics of each episode that it ends."""
        steps, self.metrics = [], []
        for env, env_actions in zip(self.envs, actions):
            steps.append(env.step(env_actions, self.record_episode_end))
            self.on_progress()
        return self.stack_steps(steps), self.metrics

    def record_episode_end(self, env: ReplayableEnv) -> None:
        """Called before the automatic reset."""
        self.metrics.append(env.adapter.compute_metrics())

    def stack_steps(self, steps: list[Step]) -> Step:
        step = join_steps(steps, np.array)
        for agent_state, frames in zip(self.envs[0].adapter.agent_states, step.frames):
            agent_state.space_adapter.check_finite(frames)
        return step

    def get_state(self, _: Sequence[None]) -> list[Any]:
        return [env.get_state() for env in self.envs]

    def restore(self, states: Sequence[Any]) -> bool:
        self.reset([state["seed"] for state in states])
        return all(env.restore(state) for env, state in zip(self.envs, states))

    def close(self) -> None:
        """Close every environment, even if some fail to."""
        while self.envs:
            try:
                self.envs.pop().wrapper.close(self.close_timeout_seconds)
            except (Exception, SystemExit) as error:
                if not self.close_timeout_seconds:
                    logger.warning(f"warning: close() of --env-id {self.spec.env_id} failed ({get_first_line(error)})")
                if isinstance(error, TimeoutError):
                    self.close_timeout_seconds = SHORT_CLOSE_TIMEOUT_SECONDS
            self.on_progress()


class RenderedShard(EnvShard):
    """One environment that renders RGB images."""

    last_image: np.ndarray | None = None

    def record_episode_end(self, env: ReplayableEnv) -> None:
        super().record_episode_end(env)
        self.last_image = self.render(None)

    def get_last_image(self, _: Any) -> np.ndarray | None:
        return self.last_image

    def get_frame_rate(self, _: Any) -> float:
        return getattr(self.envs[0].wrapper.env, "metadata", {}).get("render_fps") or 15

    def render(self, _: Any) -> np.ndarray:
        wrapper = self.envs[0].wrapper
        takes_mode = "mode" in inspect.signature(wrapper.unwrapped.render).parameters  # the old API, which Foraging keeps
        image = np.asarray(wrapper.unwrapped.render(mode="rgb_array") if takes_mode else wrapper.env.render())
        if image.ndim != 3 or image.shape[2] not in (3, 4):
            raise Stop(f"--video needs {self.spec.env_id} to return an RGB image from render(), and it does not")
        return image[..., :3].astype(np.uint8)
