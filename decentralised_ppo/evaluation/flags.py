"""The evaluation command's flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from decentralised_ppo.command_line import Count, Keywords, Natural, Size, make_flag_spec, make_integer_spec, read_flags
from decentralised_ppo.errors import Stop


def parse_snapshots(values: list[str]) -> tuple[int, ...]:
    """Return the timesteps in `values`, or an empty tuple for `all`."""
    if values in ([], ["all"]):
        return ()
    try:
        return tuple(make_integer_spec(1, 2**40).instance_from_str([value]) for value in values)
    except ValueError:
        raise ValueError(f"expected all, or numbers of timesteps, not {' '.join(values)!r}") from None


@dataclass
class Args:
    """Play saved agents, and report their returns with 95% intervals over episodes, as a table and as JSON."""

    runs: Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="RUN [RUN ...]")]
    """run directories, or directories to search for them"""
    episodes: Annotated[int, make_integer_spec(1, 10**6)] = 100
    """episodes in each match"""
    actions: Literal["sampled", "greedy"] = "sampled"
    """sample each action as training does, or take the likeliest"""
    cross_play: bool = False
    """also match each run's agents with every other run's, and with random play"""
    random: bool = True
    """include random play in --cross-play"""
    max_matches: Natural = 200
    """the limit on mixed matches, in --cross-play or with a run's own partners; if there are more, this many are sampled"""
    env_kwargs: Keywords = field(default_factory=dict)
    """play on a variant: NAME=VALUE pairs or one JSON object, which replace those of each run's own --env-kwargs"""
    random_steps: Natural | None = None
    """steps of random actions at the start of each episode: 160 frames on Atari, else 0"""
    seed: Natural = 1
    """seed of the environments and the actions, from a stream that training never uses"""
    snapshots: Annotated[tuple[int, ...] | None, make_flag_spec("all|TIMESTEPS ...", parse_snapshots, "*")] = None
    """play each run's snapshots instead of its checkpoint: all of them, or those at these timesteps"""
    script: Annotated[list[Path], tyro.conf.arg(metavar="PATH ...")] = field(default_factory=list)
    """your own copies of a training script, to play the runs whose actors they changed"""
    trust_scripts: bool = False
    """execute the script in a run's directory to play that run; it can run arbitrary code"""
    out: Path = Path("evaluations")
    """a new .json file, or a directory in which to create one"""
    video: Path | None = None
    """a new .gif or .mp4 file, for an episode of each match"""
    num_envs: Size = 20
    """the maximum number of parallel environments"""
    max_steps: Count = 100_000
    """fail if an episode has more steps than this"""
    threads: Size | None = None
    """cores to use: OMP_NUM_THREADS if set, else all"""
    rom_path: str | None = None
    """a directory that AutoROM filled; by default the run's, if it still exists, else the ROMs that ale-py ships"""


def parse_args(argv: Sequence[str]) -> Args:
    args = read_flags(Args, argv)
    if not args.runs:
        raise Stop("give at least one RUN: a run directory, or a directory of them")
    if args.video and args.video.suffix.lower() not in (".gif", ".mp4"):
        raise Stop(f"--video must end in .gif or .mp4, not {args.video.name!r}")
    return args
