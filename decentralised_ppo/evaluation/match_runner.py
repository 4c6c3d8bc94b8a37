"""Play matches in the same vector environments as training. Shapes: N environments, A agents."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.errors import Stop
from decentralised_ppo.evaluation.flags import Args
from decentralised_ppo.games import Games, GameSpec, Step, game_seeds
from decentralised_ppo.games.registry import is_atari
from decentralised_ppo.policies.agents import SEED_STREAM, Act, Agents, make_action_generator
from decentralised_ppo.policies.loader import Loader
from decentralised_ppo.policies.saved_run import SavedRun
from decentralised_ppo.training import gumbel, masked

ATARI_RANDOM_FRAMES = 160  # the usual 30 steps are too few: Space Invaders ignores its input for all of them


class Episode(NamedTuple):
    length: int
    returns: np.ndarray  # [A], clipped if training clips
    scores: np.ndarray  # [A]
    info: dict[str, float]  # the environment's own metrics
    digest: bytes  # equal for identical episodes, ignoring random actions that had no effect


def _to_byte_rows(tensor: Tensor) -> np.ndarray:
    """[N, ...] to [N, bytes]."""
    return tensor.numpy().reshape(len(tensor), -1).copy().view(np.uint8)


def _serialise_transition(previous: Step, actions: Tensor, is_random: Tensor, step: Step) -> np.ndarray:
    """Return the observations and chosen actions of the agents that acted, and all rewards, as bytes [N, bytes]."""
    present = previous.present.numpy()
    frames = [_to_byte_rows(frame) * present[:, agent_index, None] for agent_index, frame in enumerate(previous.frames)]
    chosen_actions = actions.reshape(*present.shape, -1) * (previous.present & ~is_random[:, None])[..., None]
    return np.hstack([*frames, *map(_to_byte_rows, (previous.present, chosen_actions, step.score))])


class MatchRunner:
    """Plays matches in N environments. Every match has the same initial states and the same random numbers."""

    def __init__(self, spec: GameSpec, envs: Games, clip_rewards: bool, args: Args, loader: Loader) -> None:
        self.spec, self.envs, self.clip_rewards, self.args, self.loader = spec, envs, clip_rewards, args, loader
        self.seeds = game_seeds(args.seed, spec.num_envs, SEED_STREAM)
        self.infos: dict[int, dict[str, float]] = {}  # of the episodes that have just ended, by environment index
        envs.info_listener = self.infos.__setitem__
        self.initial_step, self.initial_state = envs.reset(self.seeds), envs.state()
        self.needs_reset = False
        self.seats = envs.seats(self.initial_step)
        self.agent_cache: dict[SavedRun, Agents] = {}
        atari = is_atari(spec.env_id)
        default_random_steps = math.ceil(ATARI_RANDOM_FRAMES / spec.frame_skip) if atari else 0
        self.random_steps = default_random_steps if args.random_steps is None else args.random_steps
        # Atari's RAM records the last joystick input even if it had no effect, until one step after the random steps.
        self.first_hashed_step = self.random_steps + 1 if atari and self.random_steps else 0

    def copy_with_envs(self, spec: GameSpec, envs: Games) -> MatchRunner:
        """Return a runner for `envs` that shares this one's loaded agents."""
        runner = MatchRunner(spec, envs, self.clip_rewards, self.args, self.loader)
        runner.agent_cache = self.agent_cache
        return runner

    def reset_envs(self) -> Step:
        needs_reset, self.needs_reset = self.needs_reset, True
        # Restoring the state is preferred because `reset` reloads every ROM.
        if not needs_reset or (self.initial_state is not None and self.envs.restore(self.initial_state)):
            return self.initial_step
        return self.envs.reset(self.seeds)

    def load_agents(self, run: SavedRun) -> Agents:
        agents = self.agent_cache.get(run) or self.loader.load_agents(run, self.seats, self.initial_step)
        if self.args.cross_play or not run.snapshot:  # otherwise a snapshot plays once, and a study's may not fit in memory
            self.agent_cache[run] = agents
        return agents

    def select_actions(
        self, teams: Sequence[Act], step: Step, last_actions: Tensor, is_random: Tensor, rng: torch.Generator
    ) -> Tensor:
        """Return actions [N, A]. Where `is_random` [N], the agents still observe, so their hidden states advance."""
        views = self.envs.views(step)
        noise = [gumbel((len(is_random), *seat.logits_shape), rng) for seat in self.seats]
        actions = [masked(agent_noise, view.mask).argmax(-1) for agent_noise, view in zip(noise, views)]
        if self.args.actions == "greedy":
            noise = list(map(torch.zeros_like, noise))
        is_random = is_random.view(-1, *[1] * len(self.envs.action_shape))
        for team in teams:
            for agent_index, chosen in team(step, views, last_actions, dict(enumerate(noise))).items():
                actions[agent_index] = torch.where(is_random, actions[agent_index], chosen)
        return torch.stack(actions, 1)

    def play_match(
        self, lineup: Sequence[SavedRun | None], episode_count: int, before_step: Callable[[], object] = lambda: None
    ) -> Iterator[Episode]:
        """Yield `episode_count` episodes. `lineup` has each agent's run, or None for the random policy."""
        env_count, step = len(self.seeds), self.reset_envs()
        teams = [
            self.load_agents(run).make_act_function(
                [agent_index for agent_index, player in enumerate(lineup) if player is run], step
            )
            for run in dict.fromkeys(filter(None, lineup))
        ]
        actions = torch.zeros(env_count, len(lineup), *self.envs.action_shape, dtype=torch.long)
        rng = make_action_generator(self.args.seed)
        torch.default_generator.manual_seed(self.seeds[0])  # an edited actor may use this generator, as dropout does
        # Each environment has a fixed quota. Taking the first episodes to end would be biased towards short ones.
        remaining = np.bincount(np.arange(episode_count) % env_count, minlength=env_count)
        lengths, totals = np.zeros(env_count, int), np.zeros((env_count, 2, len(lineup)))
        hashers = [hashlib.sha256() for _ in range(env_count)]
        while remaining.any():
            if lengths[remaining > 0].max() >= self.args.max_steps:
                raise Stop(f"an episode of {self.spec.env_id} exceeded --max-steps {self.args.max_steps:,}; increase it")
            before_step()
            is_random = torch.from_numpy(lengths < self.random_steps)
            actions = self.select_actions(teams, step, actions, is_random, rng)
            previous, step = step, self.envs.step(actions)
            scores = step.score.numpy()
            totals += np.stack([scores.clip(-1, 1) if self.clip_rewards else scores, scores], 1)
            transitions = _serialise_transition(previous, actions, is_random, step)
            for n in np.flatnonzero((remaining > 0) & (lengths >= self.first_hashed_step)).tolist():
                hashers[n].update(transitions[n])
            lengths += 1
            for n in np.flatnonzero(step.done.numpy()).tolist():
                if remaining[n]:
                    remaining[n] -= 1
                    hashers[n].update(lengths[n].tobytes() + totals[n].tobytes())
                    returns, raw_scores = totals[n].copy()
                    yield Episode(int(lengths[n]), returns, raw_scores, self.infos.pop(n, {}), hashers[n].digest())
                lengths[n], totals[n], hashers[n] = 0, 0, hashlib.sha256()
