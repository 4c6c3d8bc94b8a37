"""The one interface behind which PettingZoo's and Gymnasium's APIs are wrapped."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from decentralised_ppo.common.signals import raise_after
from decentralised_ppo.errors import Stop
from decentralised_ppo.games.interface import GameSpec
from decentralised_ppo.games.registry import OLD_API_ADVICE

MAX_REWARD = float(np.finfo(np.float32).max)
CLOSE_TIMEOUT_SECONDS = 10.0


class StepResult(NamedTuple):
    """The result of a reset or a step, keyed by agent. Any agent may be missing from any field."""

    observations: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminated: Mapping[Any, Any]
    truncated: Mapping[Any, Any]
    infos: Mapping[Any, Any]  # a key that is not an agent holds information on the whole environment
    active_agents: Collection[Any]  # the agents that the environment still lists; one with no observation is waiting


class EnvWrapper:
    """One environment. Its agents and spaces are read after its first reset, since some define them only then."""

    def __init__(self, env: Any, spec: GameSpec) -> None:
        self.env, self.spec, self.env_id = env, spec, spec.env_id
        self.unwrapped = getattr(env, "unwrapped", env)
        self.declared_agents: Sequence[Any] = ()  # the first instance's `possible_agents`, which hold for every instance

    def get_spaces(self) -> dict[Any, tuple[Any, Any]]:
        """Return each agent's observation space and action space."""
        agents = self.declared_agents or self.env.possible_agents
        return {agent: (self.get_space("observation", agent), self.get_space("action", agent)) for agent in agents}

    def get_space(self, kind: str, agent: Any) -> Any:
        method = getattr(self.env, f"{kind}_space", None)
        return method(agent) if callable(method) else getattr(self.env, f"{kind}_spaces")[agent]

    def list_layers(self) -> list[Any]:
        """Return the environment's own wrappers from the outermost inwards, and the unwrapped environment."""
        layers = [self.env]
        while layers[-1] is not self.unwrapped:
            attributes = getattr(layers[-1], "__dict__", {})
            layers.append(attributes.get("env", attributes.get("aec_env", self.unwrapped)))
        return layers

    def find_method(self, name: str) -> Callable[..., Any] | None:
        """Return the outermost method `name`. Gymnasium's wrappers and PettingZoo's conversions do not forward attributes."""
        return next(filter(callable, (getattr(layer, name, None) for layer in self.list_layers())), None)

    def reset(self, seed: int | None) -> StepResult:
        raise NotImplementedError

    def step(self, actions: dict[Any, Any]) -> StepResult:
        raise NotImplementedError

    def close(self, timeout_seconds: float | None = None) -> None:
        if hasattr(self.env, "close"):
            with raise_after(timeout_seconds or CLOSE_TIMEOUT_SECONDS):
                self.env.close()

    def reset_env(self, seed: int | None) -> tuple[Any, Any]:
        """Call the environment's `reset`, and return its observations and infos."""
        result = self.env.reset(seed=seed)
        if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], (Mapping, list, tuple))):
            raise Stop(f"--env-id {self.env_id} does not return two values from reset; {OLD_API_ADVICE}")
        return result[0], result[1]

    def to_scalar_reward(self, reward: Any, agent: Any) -> Any:
        if not isinstance(reward, (float, int, np.number)):
            values = np.asarray(reward)
            if values.size != 1 or values.dtype.kind not in "biuf":
                actual = f"{values.size} values" if values.size != 1 else repr(reward)
                raise Stop(f"--env-id {self.env_id} gave {agent} a reward of {actual}, and a reward must be one number")
            reward = values.item()
        if not abs(reward) <= MAX_REWARD:
            raise Stop(f"--env-id {self.env_id} gave a reward of NaN or infinity")
        return reward
