"""The launcher's own flags."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import tyro

from decentralised_ppo.command_line import read_flags
from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.migrations import check_env_id
from decentralised_ppo.sweep.argv import format_flag, group_arguments
from decentralised_ppo.sweep.grid import parse_grid
from decentralised_ppo.sweep.slurm import Cluster
from decentralised_ppo.sweep.studies import ABLATED_SETTINGS

DESCRIPTION = "Runs a whole study, here or on Slurm. Repeat the command to resume. Flags after `--` go to the training script."
# The training flags that a study sets, and the launcher's flag to use instead of each.
RESERVED_FLAGS = {"env_id": "ENV", "seed": "--seeds", "run_dir": "--out", "xi": "--xi", "kappa": "--kappa"}
RESERVED_FLAGS |= dict.fromkeys(("regulariser", "regularizer", "algorithm"), "--methods")


@dataclass
class Args:
    study: tyro.conf.Positional[Literal["seeds", "tune", "ablate", "round-robin"]]
    """the study; each of the shell scripts fills this in"""
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """the environment, as for --env-id"""
    seeds: tuple[int, ...] = ()
    """by default 1 to 20 in the dissertation's cooperative environments, else 1 to 10; with --best-from, as many fresh ones"""
    out: Path | None = None
    """the study's directory, studies/{study}_{ENV} by default"""
    methods: tuple[str, ...] = ()
    """only these regularisers; a sweep over seeds also takes baselines, such as mappo and qmix"""
    xi: tuple[str, ...] = ()
    """magnitudes of ξ to try, instead of the study's; each method gives them its sign"""
    kappa: tuple[str, ...] = ()
    """values of κ to try, instead of the study's, for the methods that have one"""
    grid: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE,VALUE ...")] = ()
    """training flags to cross with the methods, as in --grid learning-rate=1e-3,3e-4 anneal-lr=true,false"""
    best_from: Path | None = None
    """take each method's best ξ, κ and other varied flags from the study in this directory"""
    best_by: Annotated[str | None, tyro.conf.arg(metavar="{info_KEY,lead,even}")] = None
    """the highest of an environment's own metrics, not the return; if zero-sum, the widest lead or the most even self-play"""
    script: Annotated[str, tyro.conf.arg(metavar="{auto,ram,pixel,PATH}")] = "auto"
    """the training script, or the path of your copy; auto is pixel for environments that give only images"""
    jobs: int | None = None
    """runs at once, by default one for each GPU or else each core; on Slurm, jobs at once in each array"""
    mps: tyro.conf.FlagCreatePairsOff[bool] = False
    """overlap as many runs on each GPU as fit, under NVIDIA's MPS; this has never run on a real GPU"""
    dry_run: tyro.conf.FlagCreatePairsOff[bool] = False
    """print each run's command and the expected disk usage, and write nothing"""
    slurm: tyro.conf.FlagCreatePairsOff[bool] = False
    """submit job arrays and return"""
    cluster: tyro.conf.OmitArgPrefixes[Cluster] = Cluster()


def parse_args(argv: list[str]) -> tuple[Args, list[str]]:
    """Return the launcher's flags, and the arguments for the training script."""
    split = argv.index("--") if "--" in argv else len(argv)
    launcher_argv, shared_argv = argv[:split], argv[split + 1 :]
    try:
        args = read_flags(Args, launcher_argv, DESCRIPTION)
    except Stop as error:
        raise Stop(f"{error} (see --help; training flags go after --)") from None
    check_env_id(args.env)
    counts = {"--jobs": args.jobs, "--cpus": args.cluster.cpus, "--runs-per-job": args.cluster.runs_per_job}
    for flag, count in (counts | {"--gpus": args.cluster.gpus or None}).items():
        if count is not None and count < 1:
            raise Stop(f"{flag} must be 1 or more, not {count}")
    for flag, next_argument in pairwise([*launcher_argv, "--"]):  # an empty shell variable must not start the full study
        if flag in ("--seeds", "--methods", "--xi", "--kappa", "--grid") and next_argument.startswith("--"):
            raise Stop(f"{flag} needs at least one value")
    if launcher_argv.count("--grid") > 1:
        raise Stop("give --grid once, with all its flags after it")
    args = move_xi_and_kappa(args)
    if args.cluster != Cluster() and not args.slurm:
        raise Stop("Slurm's options need --slurm; without it the study would run on this machine")
    if args.mps and args.slurm and not args.cluster.has_gpus():
        raise Stop("--mps overlaps runs on a GPU, and the jobs ask for none; add --gpus 1")
    if args.best_from and (args.xi or args.kappa):
        raise Stop("--best-from chooses ξ and κ, so leave out --xi and --kappa")
    if args.best_by and not args.best_from:
        raise Stop("--best-by needs --best-from")
    if args.best_by not in (None, "lead", "even") and not str(args.best_by).startswith("info_"):
        raise Stop(f"--best-by takes lead, even or a column of episodes.csv such as info_battle_won, not {args.best_by!r}")
    check_training_flags(args, shared_argv)
    return args, shared_argv


def move_xi_and_kappa(args: Args) -> Args:
    """Move `xi` and `kappa` from --grid to --xi and --kappa, which mean the same."""
    grid = parse_grid(args.grid)
    if (args.xi and "xi" in grid) or (args.kappa and "kappa" in grid):
        raise Stop("give ξ and κ either in --grid or as --xi and --kappa, not both")
    other_arguments = tuple(argument for argument, name in zip(args.grid, grid) if name not in ("xi", "kappa"))
    return replace(args, grid=other_arguments, xi=tuple(grid.get("xi", args.xi)), kappa=tuple(grid.get("kappa", args.kappa)))


def check_training_flags(args: Args, shared_argv: list[str]) -> None:
    if shared_argv and not shared_argv[0].startswith("-"):
        raise Stop(f"expected a training flag after --, not {shared_argv[0]!r}")
    grid, shared = parse_grid(args.grid), group_arguments(shared_argv)
    if "print_config" in shared:
        raise Stop("--print-config is for one run; give --dry-run before the -- to print each run's command")
    for name in [*shared, *grid]:
        flag = shared[name][0] if name in shared else format_flag(name)
        if name in RESERVED_FLAGS:
            raise Stop(f"the study sets {format_flag(name)} for each run; give {RESERVED_FLAGS[name]} before the -- instead")
        if args.study == "ablate" and name in ABLATED_SETTINGS:
            raise Stop(f"the ablation study sets {flag} itself; leave it out")
        if name in grid and name in shared:
            raise Stop(f"{format_flag(name)} is both in --grid and after the --; leave one out")
