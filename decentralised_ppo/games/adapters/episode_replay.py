"""Resumable environments. Pickling an environment drops its state, so its episode is replayed from its seed.

A reset may depend on earlier episodes, as in a curriculum. So the environment's attributes are saved before some resets, and
a replay starts at the latest such episode, the anchor.
"""

import time
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.attribute_tracker import SCALAR, AttributeTracker, Changes
from decentralised_ppo.games.adapters.env_adapter import EnvAdapter
from decentralised_ppo.games.adapters.global_rng import GlobalRngState
from decentralised_ppo.games.adapters.wrappers import open_wrapped_env
from decentralised_ppo.games.interface import GameSpec, Step, derive_seed
from decentralised_ppo.games.provenance import EnvModules
from decentralised_ppo.games.registry import wrap_env_errors

MAX_REPLAY_STEPS = 30_000  # a longer episode restarts, or an endless one would replay the whole run
# If a replay from the anchor differs, the state may be in a simulator's own code. It is retried from this far before.
MAX_WARM_UP_EPISODES, MAX_WARM_UP_STEPS = 8, 2000
COUNTER_TEST_RESETS = 6  # a reset that depends only on the last episode repeats a value within these
STEP_TIME_PER_ANCHOR_TIME = 50  # so that saving attributes adds about 2% to the environment's time


@dataclass
class EpisodeRecord:
    """The data that is needed to replay an episode."""

    index: int
    generators: dict[str, Any]  # the states of the environment's own generators, just before its reset
    first_checksum: int = 0  # of its first observations
    steps: int = 0
    actions: array = field(default_factory=lambda: array("i"))  # [steps × A]


class ReplayableEnv:
    """One environment that resets automatically, and records what a replay needs."""

    def __init__(self, spec: GameSpec, seed: int, modules: EnvModules) -> None:
        self.spec, self.seed, self.modules = spec, seed, modules
        self.global_rng = GlobalRngState(seed, modules.imports_torch)
        with self.global_rng:
            self.wrapper = open_wrapped_env(spec)
        self.adapter = EnvAdapter(spec, self.wrapper)
        self.episodes: list[EpisodeRecord] = []  # the last is in progress
        self.checksum = 0  # of the current episode's observations and rewards
        self.tracker: AttributeTracker | None = None
        self.anchor_index = 0
        self.anchor_changes: Changes | None = None
        self.seconds_until_anchor = 0.0  # of stepping

    def get_bit_generators(self) -> dict[str, Any]:
        """Return the environment's generators by attribute name. Under --adapter-rules 1 they persist across resets."""
        attributes = vars(self.wrapper.unwrapped)
        generators = {name: value.bit_generator for name, value in attributes.items() if type(value) is np.random.Generator}
        return {name: bit_generator for name, bit_generator in generators.items() if isinstance(bit_generator, np.random.PCG64)}

    def start_episode(self, index: int) -> None:
        episode = EpisodeRecord(index, {name: bit_generator.state for name, bit_generator in self.get_bit_generators().items()})
        seed = derive_seed(self.seed, index)
        self.global_rng.seed(seed)
        with self.global_rng:
            self.adapter.reset(seed if self.spec.adapter_rules > 1 or not index else None)
        self.checksum = 0
        self.add_to_checksum()
        episode.first_checksum = self.checksum
        self.episodes.append(episode)

    def set_anchor(self, index: int) -> None:
        """Save the attributes before episode `index`, and drop the episodes that no replay needs."""
        start_time = time.perf_counter()
        self.anchor_index, self.anchor_changes = index, self.tracker.find_changes() if self.tracker else None
        self.seconds_until_anchor = (time.perf_counter() - start_time) * STEP_TIME_PER_ANCHOR_TIME if self.tracker else 0.0
        del self.episodes[:-MAX_WARM_UP_EPISODES]
        while sum(each.steps for each in self.episodes) > min(MAX_WARM_UP_STEPS, MAX_REPLAY_STEPS):
            del self.episodes[0]

    def add_to_checksum(self) -> None:
        for agent_state in self.adapter.agent_states:
            if agent_state.present:
                self.checksum = zlib.crc32(agent_state.frame.data, self.checksum)

    def apply_actions(self, actions: Sequence[Any]) -> np.ndarray:
        episode = self.episodes[-1]
        episode.steps += 1
        if episode.steps <= MAX_REPLAY_STEPS:
            episode.actions.extend(chain(*actions) if isinstance(actions[0], list) else actions)
        start_time = time.perf_counter()
        with self.global_rng:
            score = self.adapter.step(actions)
        self.seconds_until_anchor -= time.perf_counter() - start_time
        self.checksum = zlib.crc32(score.data, self.checksum)
        self.add_to_checksum()
        return score

    def reset(self) -> Step:
        """Start the first episode. Call this once, before `step` or `restore`."""
        self.start_episode(0)
        if not self.modules.is_library_env:
            self.tracker = AttributeTracker(self.wrapper, self.modules.user_sources)
        return self.adapter.make_step(np.zeros(len(self.adapter.agent_states), np.float32), done=True)

    def step(self, actions: Sequence[Any], on_episode_end: Callable[[ReplayableEnv], None]) -> Step:
        score = self.apply_actions(actions)
        if done := self.adapter.episode_ended:
            on_episode_end(self)
            index = self.episodes[-1].index + 1
            if self.seconds_until_anchor <= 0 or self.episodes[-1].steps > MAX_REPLAY_STEPS:
                self.set_anchor(index)
            self.start_episode(index)
        return self.adapter.make_step(score, done)

    def reshape_actions(self, actions: Any) -> np.ndarray:
        """Return recorded actions as [steps, A], or [steps, A, P] with heads."""
        agent_states = self.adapter.agent_states
        return np.reshape(actions, (-1, len(agent_states), *agent_states[0].space_adapter.actions.action_shape))

    def get_state(self) -> dict[str, Any] | None:
        """Return plain values, and the actions of all recorded episodes as one array [steps, A]."""
        if self.episodes[-1].steps > MAX_REPLAY_STEPS:
            return None
        actions = np.concatenate([np.array(episode.actions, np.int32) for episode in self.episodes])
        return {
            "seed": self.seed,
            "checksum": self.checksum,
            "episodes": [(each.index, each.generators, each.first_checksum, each.steps) for each in self.episodes],
            "actions": self.reshape_actions(actions),
            "anchor": (self.anchor_index, self.anchor_changes),
            "changes": self.tracker.find_changes() if self.tracker else None,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Replay a new environment to `state`. Return whether its observations, rewards and attributes were reproduced."""
        episodes = [EpisodeRecord(*saved) for saved in state["episodes"]]
        action_arrays = np.split(state["actions"], np.cumsum([episode.steps for episode in episodes])[:-1])
        for episode, actions in zip(episodes, action_arrays):
            episode.actions.extend(actions.ravel().tolist())
        current, changes = episodes[-1], state.get("changes")
        self.anchor_index, self.anchor_changes = state.get("anchor", (current.index, None))
        if current.index and changes is None and self.has_reset_counter(current):
            return False
        start_indices = dict.fromkeys([self.anchor_index - episodes[0].index, 0])
        if not any(self.replay_episodes(episodes[start_index:], state["checksum"]) for start_index in start_indices):
            return False
        self.episodes, self.seconds_until_anchor = episodes, 0.0
        for agent_state in self.adapter.agent_states:
            agent_state.last_frame = None  # any truncation was reported before the save
        # A replay of the first episode skips nothing, so it also reproduces what the tracker cannot set.
        return changes is None or not self.tracker or self.tracker.load_changes(changes) or not current.index

    def has_reset_counter(self, episode: EpisodeRecord) -> bool:
        """Whether a number is new at each repeat of one reset. A state with no attributes cannot restore such a counter."""
        if not self.tracker:
            return False
        values = defaultdict(set)
        for _ in range(COUNTER_TEST_RESETS):
            self.restart_episode(episode)
            for address, slot in self.tracker.walk_objects()[0].items():
                if slot[0] == SCALAR:
                    values[address].add(slot)
        return COUNTER_TEST_RESETS in map(len, values.values())

    def restart_episode(self, episode: EpisodeRecord) -> None:
        if self.tracker and self.anchor_changes is not None and episode.index == self.anchor_index:
            self.tracker.load_changes(self.anchor_changes)
        for name, bit_generator in self.get_bit_generators().items():
            if name in episode.generators:
                bit_generator.state = episode.generators[name]
        self.start_episode(episode.index)

    def replay_episodes(self, episodes: list[EpisodeRecord], checksum: int) -> bool:
        """Return whether the last of `episodes` reaches `checksum`. An earlier one may diverge, which may raise an error."""
        for episode in episodes:
            matches = False
            with suppress(Stop), wrap_env_errors(self.spec.env_id):
                if episodes[-1].index:  # otherwise the first reset has just begun it
                    self.restart_episode(episode)
                if episode is episodes[-1] and self.checksum != episode.first_checksum:
                    return False
                for actions in self.reshape_actions(episode.actions).tolist():
                    if self.adapter.episode_ended:
                        break
                    self.apply_actions(actions)
                matches = self.checksum == checksum and not self.adapter.episode_ended
        return matches
