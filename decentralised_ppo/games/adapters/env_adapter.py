"""Track which agents of one environment act, receive rewards and continue their episodes. docs/games.md gives the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper, StepResult
from decentralised_ppo.games.adapters.episode_metrics import FINAL_OBSERVATION_KEYS, average_metrics, flatten_info
from decentralised_ppo.games.adapters.global_state import GlobalStateReader
from decentralised_ppo.games.adapters.mask_methods import MaskReader, find_mask_reader
from decentralised_ppo.games.adapters.space_adapter import SpaceAdapter, make_space_adapters
from decentralised_ppo.games.interface import GameSpec, Step


@dataclass(slots=True)
class AgentState:
    """One agent's state in the current episode."""

    space_adapter: SpaceAdapter
    frame: np.ndarray  # its latest observation
    mask: np.ndarray
    needs_action: bool = False  # the environment expects an action from it
    present: bool = False  # it needs an action and has a legal one
    keep: bool = False  # it has acted in this episode
    has_ended: bool = False  # the environment has terminated or truncated it
    truncated: bool = False  # by a time limit
    last_frame: np.ndarray | None = None  # of a truncated episode, until a step has reported it

    def end_episode(self) -> None:
        if self.keep and self.truncated:
            self.last_frame = self.frame
        self.keep = self.has_ended = self.truncated = False

    def set_final_frame(self, observation: Any, info: Any) -> None:
        keys = FINAL_OBSERVATION_KEYS if isinstance(info, Mapping) else ()
        observation = next((info[key] for key in keys if info.get(key) is not None), observation)
        if observation is not None:
            self.frame = self.space_adapter.preprocess_observation(observation)


class EnvAdapter:
    """Steps one environment. Its `Step`s have no N axis, and their frames have not yet been checked for NaN."""

    def __init__(self, spec: GameSpec, wrapper: EnvWrapper) -> None:
        self.spec, self.wrapper = spec, wrapper
        self.bootstrap = spec.env_id != "simple_spread"  # its time limit is part of the task
        self.may_wait = spec.adapter_rules > 1
        self.agent_states: list[AgentState] = []
        self.episode_ended = True
        self.agents: set[Any] = set()
        self.mask_reader: MaskReader | None = None
        self.state_reader = GlobalStateReader(wrapper) if spec.with_state else None
        self.global_state: np.ndarray | None = None
        self.last_global_state: np.ndarray | None = None  # after the latest step, before any reset
        self.infos: Mapping[Any, Any] = {}  # of the latest step
        self.agent_metrics: dict[Any, dict[str, float]] = {}  # from the info with which each agent ended

    def reset(self, seed: int | None) -> None:
        result = self.wrapper.reset(seed)
        if not self.agent_states:
            space_adapters = make_space_adapters(self.spec, self.wrapper)
            self.agent_states = [AgentState(each, each.blank, each.actions.full_mask) for each in space_adapters]
            self.agents = {each.agent for each in space_adapters}
            self.mask_reader = find_mask_reader(self.wrapper, space_adapters)
        for state in self.agent_states:
            state.end_episode()
        self.agent_metrics = {}
        self.update_states(result)
        if self.state_reader:
            self.global_state = self.state_reader.read_state()
        if self.episode_ended:
            raise Stop(f"--env-id {self.spec.env_id} has none of its possible_agents in `agents` after a reset")

    def update_states(self, result: StepResult) -> None:
        """Update each agent's state from `result`. Observations are copied now, before the environment reuses its arrays."""
        observations, _, terminated, truncated, infos, active_agents = result
        if not self.agents.issuperset(active_agents):
            undeclared_agent = next(agent for agent in active_agents if agent not in self.agents)
            raise Stop(
                f"--env-id {self.spec.env_id} has the agent {undeclared_agent}, which possible_agents did not list at the "
                "first reset; list there every agent that can ever appear, and vary only `agents`"
            )
        if self.mask_reader:
            self.mask_reader.start_step(active_agents)
        self.episode_ended, self.infos = True, infos
        for state in self.agent_states:
            agent = state.space_adapter.agent
            state.needs_action = state.present = False
            if terminated.get(agent) or truncated.get(agent):
                if not state.has_ended:
                    state.has_ended, state.truncated = True, self.bootstrap and not terminated.get(agent)
                    self.agent_metrics[agent] = flatten_info(infos.get(agent))
                    if state.truncated:
                        state.set_final_frame(observations.get(agent), infos.get(agent))
            elif agent in active_agents and observations.get(agent) is not None:
                if state.has_ended:  # it has rejoined, and starts a new episode
                    state.end_episode()
                self.request_action(state, observations[agent], infos.get(agent))
                self.episode_ended = False
            elif agent in active_agents and not state.has_ended:
                if not self.may_wait:
                    raise Stop(f"--env-id {self.spec.env_id} gave {agent} no observation; to wait, it needs --adapter-rules 2")
                self.episode_ended = False
            if not (self.may_wait or state.present):
                state.end_episode()

    def request_action(self, state: AgentState, observation: Any, info: Any) -> None:
        adapter = state.space_adapter
        state.frame, state.mask = adapter.preprocess_unchecked(observation), adapter.get_action_mask(observation, info)
        if self.mask_reader and state.mask is adapter.actions.full_mask:
            state.mask = self.mask_reader.read_mask(adapter)
        state.needs_action = True
        state.present = state.mask is adapter.actions.full_mask or bool(state.mask.any())
        if not (state.present or self.may_wait):
            raise Stop(f"--env-id {self.spec.env_id} masked every action of {adapter.name}, which needs --adapter-rules 2")

    def step(self, actions: Sequence[int]) -> np.ndarray:
        """Repeat `actions` for up to --frame-skip frames, and return each agent's summed reward [A]."""
        score, to_scalar_reward = np.zeros(len(self.agent_states), np.float32), self.wrapper.to_scalar_reward
        for frames_left in reversed(range(self.spec.frame_skip)):
            env_actions = {}
            for state, action in zip(self.agent_states, actions):
                if state.needs_action:
                    env_actions[state.space_adapter.agent] = state.space_adapter.decode_action(action if state.present else 0)
                    state.keep |= state.present
            result = self.wrapper.step(env_actions)
            for agent_index, state in enumerate(self.agent_states):
                agent = state.space_adapter.agent
                if (self.may_wait or state.present) and (reward := to_scalar_reward(result.rewards.get(agent, 0), agent)):
                    score[agent_index] += reward
            acted = [state.present for state in self.agent_states] if frames_left else []
            self.update_states(result)
            if not (frames_left and self.can_repeat(actions, acted)):
                break
        if self.state_reader and not self.episode_ended:
            self.global_state = self.state_reader.read_state()
        elif self.state_reader and any(state.truncated or state.last_frame is not None for state in self.agent_states):
            self.global_state = self.state_reader.read_state()  # after a termination it is not needed, and may not exist
        self.last_global_state = self.global_state
        return score

    def can_repeat(self, actions: Sequence[int], acted: list[bool]) -> bool:
        """An agent that did not act has no action to repeat, and an action that is now masked may not be repeated."""
        repeatable = [
            did_act and state.space_adapter.actions.is_legal(state.mask, action)
            for state, action, did_act in zip(self.agent_states, actions, acted)
            if state.present
        ]
        return bool(repeatable) and all(repeatable)

    def compute_metrics(self) -> dict[str, float]:
        """Return the numbers in the last infos of the episode that has just ended."""
        shared_info = {key: value for key, value in self.infos.items() if key not in self.agents}
        agents = [state.space_adapter.agent for state in self.agent_states]
        by_agent = [self.agent_metrics.get(agent, {}) | flatten_info(self.infos.get(agent)) for agent in agents]
        return average_metrics(by_agent, flatten_info(shared_info, len(agents)))

    def make_step(self, score: np.ndarray, done: bool) -> Step:
        """Return the current state. Fields with one value for each agent are tuples, since `Step.join` keeps lists apart."""
        frames, masks, present, keep, cut = [], [], [], [], []
        for state in self.agent_states:
            frames.append(state.frame if state.present else state.space_adapter.blank)
            masks.append(state.mask if state.present else state.space_adapter.actions.full_mask)
            present.append(state.present)
            keep.append(state.keep)
            cut.append(state.last_frame is not None)
        step = Step(frames, tuple(present), score, tuple(keep), done, masks, state=self.global_state)
        if not any(cut):
            return step
        last_frames = [
            state.space_adapter.blank if state.last_frame is None else state.last_frame for state in self.agent_states
        ]
        for state in self.agent_states:
            state.last_frame = None
        return step._replace(cut=tuple(cut), last_frames=last_frames, last_state=self.last_global_state)
