"""Gymnasium's API, for a single agent or for a team whose spaces have one part for each agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper, StepResult

TUPLE_SPACES = (spaces.Tuple, list, tuple)


def split_space(space: Any) -> dict[str, Any]:
    """Return the parts of a composite `space`, by the names that they would have as agents."""
    if isinstance(space, Mapping):
        return dict(space.items())
    if isinstance(space, TUPLE_SPACES) or (isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1):
        return {f"agent_{index}": space[index] for index in range(len(space))}
    return {}


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or bool(getattr(value, "shape", None))


class GymnasiumEnvWrapper(EnvWrapper):
    """A Gymnasium environment. If its observation and action spaces have the same parts, these may be a team's."""

    agents: list[str] = []
    last_actions: dict[str, Any] = {}  # by agent
    was_probed = False  # whether `is_team` stepped the environment

    def is_team(self) -> bool:
        observation_space, action_space = self.env.observation_space, self.env.action_space
        parts, choice = split_space(action_space), self.spec.composite_spaces
        is_composite = isinstance(observation_space, (*TUPLE_SPACES, Mapping))
        if not (parts and is_composite and split_space(observation_space).keys() == parts.keys()):
            if choice == "team":
                raise Stop(
                    f"--composite-spaces team needs Tuple or Dict spaces with the same parts, and --env-id {self.env_id} has "
                    f"{observation_space} and {action_space}; leave it out"
                )
            return False
        if len(parts) == 1 and not isinstance(action_space, TUPLE_SPACES):
            return False
        if choice and len(parts) > 1:
            return choice == "team"
        agent_count = getattr(self.unwrapped, "n_agents", None)
        if agent_count in (1, len(parts)):
            return agent_count == len(parts)
        for space in parts.values():
            space.seed(0)
        self.was_probed = True
        reward = self.env.step(self.join_actions({agent: space.sample() for agent, space in parts.items()}))[1]
        if isinstance(reward, Mapping) or (np.ndim(reward) > 0 and len(reward) == len(parts)):
            return True
        if len(parts) > 1:
            raise Stop(
                f"--env-id {self.env_id} has spaces of {len(parts)} parts and one reward, so it could be {len(parts)} agents "
                "or one; give --composite-spaces team for an agent for each part, or --composite-spaces single"
            )
        return False

    def get_spaces(self) -> dict[Any, tuple[Any, Any]]:
        pair = self.env.observation_space, self.env.action_space
        if not self.team:
            return {self.agents[0]: pair}
        observation_spaces, action_spaces = map(split_space, pair)
        return {agent: (observation_spaces[agent], action_spaces[agent]) for agent in self.agents}

    def reset(self, seed: int | None) -> StepResult:
        observations, infos = self.reset_env(seed)
        if not self.agents:
            self.action_space = self.env.action_space
            self.team = self.is_team()
            self.agents = list(split_space(self.action_space)) if self.team else ["agent_0"]
            if self.was_probed:
                observations, infos = self.reset_env(seed)
        self.active_agents = self.agents
        return StepResult(self.split_by_agent(observations, "observations"), {}, {}, {}, self.split_infos(infos), self.agents)

    def step(self, actions: dict[Any, Any]) -> StepResult:
        # The environment takes an action from every agent, so one that has ended repeats its last.
        self.last_actions = self.last_actions | actions
        env_action = self.join_actions(self.last_actions) if self.team else self.last_actions[self.agents[0]]
        observations, rewards, terminated, truncated, infos = self.env.step(env_action)
        terminated, truncated = self.split_by_agent(terminated, "terminations"), self.split_by_agent(truncated, "truncations")
        self.active_agents = [agent for agent in self.active_agents if not (terminated.get(agent) or truncated.get(agent))]
        observations, rewards = self.split_by_agent(observations, "observations"), self.split_by_agent(rewards, "rewards")
        return StepResult(observations, rewards, terminated, truncated, self.split_infos(infos), self.active_agents)

    def join_actions(self, actions: dict[str, Any]) -> Any:
        """Return a team's action, from `actions` in the order of the action space."""
        if isinstance(self.action_space, spaces.MultiDiscrete):
            return np.array(list(actions.values()), self.action_space.dtype)
        return tuple(actions.values()) if isinstance(self.action_space, TUPLE_SPACES) else dict(actions)

    def split_by_agent(self, values: Any, name: str) -> Mapping[str, Any]:
        """Convert `values`, a sequence or a dict with a value for each agent or else one value for all, to a dict by agent."""
        if self.team and isinstance(values, dict) and isinstance(self.action_space, Mapping):
            return dict.fromkeys(self.agents, True) if values.get("__all__") else values
        if not (self.team and is_sequence(values)):
            return dict.fromkeys(self.agents, values)
        if len(values) != len(self.agents):
            raise Stop(f"--env-id {self.env_id} gave {len(values)} {name} for its {len(self.agents)} agents")
        return dict(zip(self.agents, values))

    def split_infos(self, infos: Any) -> Mapping[str, Any]:
        if not (self.team and isinstance(infos, dict)):
            return self.split_by_agent(infos, "infos")
        if infos.get("action_mask") is None:
            return infos
        masks = self.split_by_agent(infos["action_mask"], "masks")
        return infos | {agent: infos.get(agent, {}) | {"action_mask": mask} for agent, mask in masks.items()}
