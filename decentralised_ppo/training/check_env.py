"""Step an environment with random actions for a few seconds, and print what training will receive from it."""

import json
import math
import os
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import numpy as np
import torch
import tyro
from gymnasium import spaces

from decentralised_ppo.command_line import Frames, Keywords, Positive, make_integer_spec, read_flags
from decentralised_ppo.errors import Stop, command
from decentralised_ppo.games import Games, GameSpec, Seat, Step, game_seeds, make_games
from decentralised_ppo.games.adapters.observations import remove_mask
from decentralised_ppo.games.adapters.space_adapter import get_declared_spaces, has_image_observations
from decentralised_ppo.games.adapters.worker_process import WorkerProcess
from decentralised_ppo.policies.script_loading import STOCK_SCRIPTS, load_script
from decentralised_ppo.training.flags import MAX_ROLLOUT_BYTES, RunArgs

NUM_ENVS = 4
MAX_REPEATED_STEPS = 120  # enough to cross the end of a short episode
MAX_REWARD = math.sqrt(np.finfo(np.float32).max)  # the value loss squares it


@dataclass
class Flags:
    """Step an environment with random actions. Print what training will receive from it, and which command trains it."""

    env_id: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """the environment, as a training script's --env-id takes it"""
    env_kwargs: Keywords = field(default_factory=dict)
    """arguments for the environment, as NAME=VALUE pairs or one JSON object"""
    frame_skip: Frames | None = None
    """frames that each action is repeated for: 4 on Atari, else 1"""
    action_bins: Annotated[int, make_integer_spec(2, 1024)] | None = None
    """levels in each dimension of a continuous action, as in training"""
    composite_spaces: Literal["team", "single"] | None = None
    """for a Gymnasium environment with Tuple or Dict spaces and one reward: an agent for each part, or a single agent"""
    seconds: Positive = 2.0
    """how long to play; the checks of seeds and of resuming take up to as long again"""


def iterate_random_steps(envs: Games, step: Step, seconds: float = math.inf) -> Iterator[Step]:
    """Yield one or more steps after `step`. All environments get the same random numbers, so only their seeds differ."""
    generator, deadline = torch.Generator().manual_seed(0), time.monotonic() + seconds
    while True:
        shapes = [(*envs.action_shape, count) for count in envs.num_actions]
        priorities = [torch.rand(shape, generator=generator).expand(NUM_ENVS, *shape) for shape in shapes]
        masked_priorities = [each + mask for each, mask in zip(priorities, step.masks)] if step.masks else priorities
        yield (step := envs.step(torch.stack([each.argmax(-1) for each in masked_priorities], 1)))
        if time.monotonic() > deadline:
            return


def hash_step(step: Step) -> list[list[int]]:
    """Return hashes of the observations and rewards of each environment."""
    return [[hash(part[n].numpy().tobytes()) for part in (*step.frames, step.score)] for n in range(NUM_ENVS)]


class RolloutStatistics:
    """Statistics of the random steps so far."""

    def __init__(self, agent_count: int) -> None:
        self.frame_ranges = np.tile([math.inf, -math.inf], (agent_count, 1))  # [A, (low, high)]
        self.reward_ranges = self.frame_ranges.copy()
        self.action_counts = np.zeros(agent_count, int)
        self.ever_legal: list[Any] = [False] * agent_count  # per agent [K] or [P, K]
        self.always_legal: list[Any] = [True] * agent_count
        self.metrics: dict[str, list[float]] = defaultdict(list)  # from the episodes' last infos
        self.lengths: list[int] = []
        self.current_lengths = np.zeros(NUM_ENVS, int)
        self.step_count = 0

    def add_info(self, _: int, info: dict[str, float]) -> None:
        for key, value in info.items():
            self.metrics[key].append(value)

    def add_step(self, step: Step) -> None:
        self.step_count += NUM_ENVS
        self.current_lengths += 1
        self.lengths += self.current_lengths[step.done.numpy()].tolist()
        self.current_lengths[step.done.numpy()] = 0
        for agent_index, (frames, present) in enumerate(zip(step.frames, step.present.numpy().T)):
            self.action_counts[agent_index] += present.sum()
            if step.masks:
                self.ever_legal[agent_index] |= step.masks[agent_index].numpy().any(0)
                self.always_legal[agent_index] &= step.masks[agent_index].numpy().all(0)
            for ranges, values in (
                (self.frame_ranges, frames.numpy()[present]),
                (self.reward_ranges, step.score.numpy()[:, agent_index]),
            ):
                if values.size:
                    ranges[agent_index] = min(ranges[agent_index, 0], values.min()), max(ranges[agent_index, 1], values.max())


def format_range(low: float, high: float) -> str:
    return "none" if low > high else f"always {low:g}" if low == high else f"{low:g} to {high:g}"


def describe_actions(seat: Seat, statistics: RolloutStatistics) -> str:
    ever_legal, always_legal = statistics.ever_legal[seat.number], statistics.always_legal[seat.number]
    if not seat.action_shape:
        return f"{seat.num_actions:,}" + ("" if np.all(always_legal) else ", with a mask")
    # Masks also remove the padding of heads, so only one that varies is the environment's own.
    text = f"{seat.action_shape[0]:,} heads of up to {seat.num_actions:,} each"
    return text + (", with a mask" if np.any(ever_legal & np.logical_not(always_legal)) else "")


def describe_agent(seat: Seat, declared: tuple[Any, Any] | None, statistics: RolloutStatistics) -> Iterator[str]:
    agent_index = seat.number
    if declared:
        yield f"  spaces        {' '.join(str(declared[0]).split())} and {declared[1]}"
    components = [f"an image of {'×'.join(map(str, seat.image_shape))}"] if seat.image_shape else []
    components += [f"a vector of {seat.vector_size:,}"] if seat.vector_size else []
    low, high = statistics.frame_ranges[agent_index]
    yield f"  observations  {' and '.join(components)}; {format_range(low, high)}"
    space = remove_mask(declared[0]) if declared and not seat.image_shape else None
    if isinstance(space, spaces.Box) and (low < np.float32(space.low.min()) or high > np.float32(space.high.max())):
        yield "                some lie outside the space; training takes them as they are"
    actions = describe_actions(seat, statistics)
    yield f"  actions       {actions}; it acts in {statistics.action_counts[agent_index] / statistics.step_count:.0%} of steps"
    yield f"  rewards       {format_range(*statistics.reward_ranges[agent_index])}"


def describe_agents(seats: list[Seat], declared: dict[str, tuple[Any, Any]], statistics: RolloutStatistics) -> Iterator[str]:
    """Agents with the same description are listed together."""
    names = defaultdict(list)
    for seat in seats:
        names[tuple(describe_agent(seat, declared.get(seat.name), statistics))].append(seat.name)
    for lines, agent_names in names.items():
        yield from (", ".join(agent_names), *lines)


def describe_episodes(statistics: RolloutStatistics) -> str:
    if not statistics.lengths:
        return f"episodes  none ended in {statistics.current_lengths.max():,} steps; to play for longer, raise --seconds"
    shortest, longest, mean = min(statistics.lengths), max(statistics.lengths), np.mean(statistics.lengths)
    lengths = f"{shortest:,} to {longest:,}, with a mean of {mean:.1f}" if shortest < longest else shortest
    return f"episodes  {len(statistics.lengths):,} ended, of length {lengths}"


def describe_extras(envs: Games, statistics: RolloutStatistics) -> Iterator[str]:
    for key, values in statistics.metrics.items():
        yield f"info      {' '.join(key.split())} has a mean of {np.mean(values):.3g} in {len(values):,} episodes"
    if envs.data_files:
        yield f"data      a run's hash covers {', '.join(map(os.path.relpath, envs.data_files))}"
    if getattr(envs, "needs_own_process", False):
        yield "workers   one process for each environment, since it has global state or does not follow its seed"


def hash_rollout(envs: Games, max_steps: int, seconds: float = math.inf) -> list[list[list[int]]]:
    """Reset `envs` with fixed seeds, and return `hash_step` of the reset and of each random step after it."""
    first_step = envs.reset(game_seeds(1, NUM_ENVS))
    return [hash_step(first_step), *map(hash_step, islice(iterate_random_steps(envs, first_step, seconds), max_steps))]


def check_reproducibility(envs: Games, seconds: float) -> Iterator[str]:
    expected = hash_rollout(envs, MAX_REPEATED_STEPS, seconds / 4)
    state = envs.state()
    actual = hash_rollout(envs, len(expected) - 1)
    if actual != expected:
        yield "seeds     a seed does NOT repeat; draw all that is random from the seed that reset is given"
    elif all(each == step[0] for step in expected for each in step):
        yield "seeds     a seed repeats, and other seeds played the same when given the same actions"
    else:
        yield "seeds     a seed repeats, and other seeds give other episodes"
    if state is not None and envs.restore(state):
        yield "resuming  is exact"
    else:
        yield "resuming  restarts the episodes in new environments, since a replay does not reach the same state"


def format_env_arguments(flags: Flags) -> list[str]:
    argv = ["--env-id", flags.env_id]
    if flags.env_kwargs:
        argv += ["--env-kwargs", *(f"{name}={json.dumps(value)}" for name, value in flags.env_kwargs.items())]
    for name in ("frame_skip", "action_bins", "composite_spaces"):
        if value := getattr(flags, name):
            argv += [f"--{name.replace('_', '-')}", str(value)]
    return argv


def call_in_worker[Result](function: Callable[[GameSpec], Result], spec: GameSpec) -> Result:
    """An instance in this process could leave global state, which the workers would then inherit."""
    with closing(WorkerProcess(spec.env_id, SimpleNamespace(function=function, close=lambda: None))) as worker:
        return worker.call_method("function", spec)


def parse_training_args(flags: Flags) -> RunArgs:
    """Return the parsed arguments of the script that suits the environment, defaults included."""
    args: RunArgs = load_script(STOCK_SCRIPTS["ppo_decentralised_ram"]).parse_args(format_env_arguments(flags))
    if call_in_worker(has_image_observations, args.game_spec()):
        args = load_script(STOCK_SCRIPTS["ppo_decentralised_pixel"]).parse_args(format_env_arguments(flags))
    return args


def format_training_command(flags: Flags, args: RunArgs, step: Step) -> str:
    script = f"{args.script}.py"
    argv = [*(["python", script] if Path(script).exists() else [args.script.replace("_", "-")]), *format_env_arguments(flags)]
    rollout_bytes = sum(frames[0].nbytes for frames in step.frames) * args.frame_stack * args.num_steps  # for each environment
    if rollout_bytes * args.num_envs > MAX_ROLLOUT_BYTES:
        argv += ["--num-envs", str(max(MAX_ROLLOUT_BYTES // rollout_bytes, 1))]
    return shlex.join(argv)


@command
def main(argv: Sequence[str] | None = None) -> int:
    flags = read_flags(Flags, argv)
    args = parse_training_args(flags)
    spec = replace(args.game_spec(), num_envs=NUM_ENVS, threads=1)
    declared = call_in_worker(get_declared_spaces, spec)
    with closing(make_games(spec)) as envs:
        next(iterate_random_steps(envs, envs.reset(game_seeds(0, NUM_ENVS))))  # untimed: it may compile
        first_step = envs.reset(game_seeds(0, NUM_ENVS))
        statistics, start_time = RolloutStatistics(len(envs.agents)), time.monotonic()
        envs.info_listener = statistics.add_info
        for step in iterate_random_steps(envs, first_step, flags.seconds):
            statistics.add_step(step)
        if not args.clip_rewards and (largest := np.abs(statistics.reward_ranges).max()) > MAX_REWARD:
            raise Stop(f"--env-id {args.env_id} gave a reward of size {largest:g}, whose square overflows; scale it down")
        rate = statistics.step_count / (time.monotonic() - start_time)
        print(f"{args.env_id}, in {statistics.step_count:,} steps of random play\n")
        print(*describe_agents(envs.seats(first_step), declared, statistics), "", describe_episodes(statistics), sep="\n")
        print(f"speed     {rate:,.0f} steps a second, with {NUM_ENVS} environments on one core")
        print(*describe_extras(envs, statistics), *check_reproducibility(envs, flags.seconds), sep="\n")
    print(f"\nTrain it with:\n  {format_training_command(flags, args, first_step)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
