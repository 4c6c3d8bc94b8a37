"""PettingZoo's parallel and AEC APIs."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pettingzoo import AECEnv

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper, StepResult


class ParallelEnvWrapper(EnvWrapper):
    """A PettingZoo parallel environment. As in RLlib, the key "__all__" ends the episode for every agent."""

    def reset(self, seed: int | None) -> StepResult:
        observations, infos = self.reset_env(seed)
        self.check_dicts(observations=observations, infos=infos)
        self.ended_agents: set[Any] = set()  # at any time in this episode
        self.live_agents = set(self.env.agents)
        return StepResult(observations, {}, {}, {}, infos, self.env.agents)

    def step(self, actions: dict[Any, Any]) -> StepResult:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self.check_dicts(
            observations=observations, rewards=rewards, terminations=terminated, truncations=truncated, infos=infos
        )
        active_agents = self.env.agents
        if terminated.get("__all__"):  # an agent that is itself marked as truncated stays so
            terminated = {agent: terminated.get(agent) or not truncated.get(agent) for agent in self.env.possible_agents}
            active_agents = ()
        elif truncated.get("__all__"):
            truncated, active_agents = dict.fromkeys(self.env.possible_agents, True), ()
        elif any(terminated.values()) or any(truncated.values()):
            ended_agents = {agent for flags in (terminated, truncated) for agent, flag in flags.items() if flag}
            # If the last agents end and are still listed, any other listed agent belongs to an automatic reset.
            if self.live_agents <= ended_agents and not self.live_agents.isdisjoint(active_agents):
                infos = {key: info for key, info in infos.items() if key in ended_agents or key not in active_agents}
                active_agents = ()
            self.ended_agents |= ended_agents
        self.live_agents = set(active_agents)
        if self.ended_agents:
            self.live_agents -= self.ended_agents.difference(observations)
        return StepResult(observations, rewards, terminated, truncated, infos, active_agents)

    def check_dicts(self, **fields: Any) -> None:
        for name, value in fields.items():
            if not isinstance(value, (dict, Mapping)):
                raise Stop(f"--env-id {self.env_id} gave its {name} as a {type(value).__name__}; give a dict by agent")


def is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6)  # an environment may add its rewards in float32


@dataclass(slots=True)
class RewardAccount:
    """Compares one agent's entries in `rewards`, which come at once, with its reward from `last()`, which comes at its turn.

    `last()` decides, unless it has so far in the episode always been 0, or always the episode's running total. That is what
    an environment gives if it keeps `rewards` right but does not add to `_cumulative_rewards`, or does not clear them.
    """

    since_turn: float = 0.0
    total: float = 0.0
    last_is_zero: bool = True
    last_is_total: bool = True

    def add_reward(self, reward: float) -> None:
        self.since_turn += reward
        self.total += reward

    def compute_correction(self, last_reward: float) -> float:
        self.last_is_zero &= not last_reward
        self.last_is_total &= is_close(last_reward, self.total)
        credited, self.since_turn = self.since_turn, 0.0
        return 0.0 if self.last_is_zero or self.last_is_total or is_close(last_reward, credited) else last_reward - credited


class AECEnvWrapper(EnvWrapper):
    """A PettingZoo AEC environment. A step is one agent's action."""

    def reset(self, seed: int | None) -> StepResult:
        self.env.reset(seed=seed)
        if not hasattr(self.env, "terminations") and hasattr(self.env, "dones"):
            raise Stop(f"--env-id {self.env_id} has dones, as in the old API; keep terminations and truncations instead")
        self.accounts: dict[Any, RewardAccount] = defaultdict(RewardAccount)
        self.overrides_last = getattr(type(self.env), "last", AECEnv.last) is not AECEnv.last
        # Each wrapper that forwards an attribute takes microseconds, so these two are found once for an episode.
        self.agent_count = len(self.env.possible_agents)
        self.reward_holder = next((layer for layer in self.list_layers() if "_cumulative_rewards" in vars(layer)), self.env)
        return self.collect_result({})

    def step(self, actions: dict[Any, Any]) -> StepResult:
        (action,) = actions.values()
        self.env.step(action)
        rewards = dict(getattr(self.env, "rewards", {}))
        for agent, reward in rewards.items():
            rewards[agent] = reward = self.to_scalar_reward(reward, agent)
            if reward:
                self.accounts[agent].add_reward(float(reward))
        return self.collect_result(rewards)

    def correct_rewards(self, rewards: dict[Any, Any], agents: Collection[Any]) -> None:
        """Add to `rewards` whatever else `last()` gives to `agents`. An overridden `last` serves only the selected agent."""
        cumulative_rewards = getattr(self.reward_holder, "_cumulative_rewards", {})
        for agent in agents:
            last_reward = self.env.last(False)[1] if self.overrides_last else cumulative_rewards.get(agent, 0)
            if correction := self.accounts[agent].compute_correction(float(self.to_scalar_reward(last_reward, agent))):
                rewards[agent] = rewards.get(agent, 0) + correction

    def collect_result(self, rewards: dict[Any, Any]) -> StepResult:
        """Step past the agents that have ended, as the API requires, up to the next agent that can act."""
        env, observations, terminated, truncated, infos = self.env, {}, {}, {}, {}
        selected_agents = set()
        for _ in range(self.agent_count + 1):
            terminations, truncations, agents, active_agents = env.terminations, env.truncations, env.agents, []
            infos.update(env.infos)  # a dead step deletes its agent's
            for agent in agents:
                if terminations.get(agent):
                    terminated[agent] = True
                elif not truncations.get(agent):
                    active_agents.append(agent)
                elif agent not in truncated:
                    truncated[agent], observations[agent] = True, env.observe(agent)
            if not agents or not (active_agents or self.overrides_last):
                self.correct_rewards(rewards, agents)
                return StepResult(observations, rewards, terminated, truncated, infos, ())
            selected = env.agent_selection
            selected_agents.add(selected)
            self.correct_rewards(rewards, [selected])
            if selected in active_agents:
                observations[selected] = env.observe(selected)
            if selected in active_agents or selected_agents.issuperset(agents):
                return StepResult(observations, rewards, terminated, truncated, infos, active_agents)
            env.step(None)
        raise Stop(f"--env-id {self.env_id} keeps selecting {selected}, which has ended; its step must call _was_dead_step")
