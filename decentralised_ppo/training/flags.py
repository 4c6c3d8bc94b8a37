"""The flags that any learner has, and the defaults that depend on the environment."""

import importlib.util
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_type_hints

import torch
import tyro

from decentralised_ppo.command_line import Count, Frames, Keywords, Natural, Size, Weight, make_integer_spec
from decentralised_ppo.common.cpu_count import get_default_thread_count
from decentralised_ppo.common.cuda import has_usable_gpu
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec
from decentralised_ppo.games.matrix import MATRIX_GAMES
from decentralised_ppo.games.registry import DISSERTATION_ENVS, find_env, has_shaped_reward, is_atari, is_built_in
from decentralised_ppo.storage.migrations import complete_settings
from decentralised_ppo.storage.run_config import RunConfig, read_config
from decentralised_ppo.training.origin import find_origin
from decentralised_ppo.training.partners_pool import resolve_partners

# These flags are recorded but do not change what is learned. All others, a copy's own among them, are the run's settings.
OPTIONS = {"run_dir", "exp_name", "checkpoint_seconds", "cuda", "cuda_graphs", "torch_deterministic", "threads", "rom_path"}
OPTIONS |= {"cpu_graphs", "fused", "track", "wandb_project_name", "wandb_entity", "stop_at", "snapshots", "init_from"}
OPTIONS |= {"allow_rivalry"}  # of the baselines
OPTIONS |= {"partners", "partner_scripts", "trust_scripts"}
MAX_ROLLOUT_TIMESTEPS, MAX_ROLLOUT_BYTES = 2**20, 8 * 2**30


@dataclass
class RunArgs:
    """The flags of any learner: its environments, its length, its hardware and its run directory."""

    pixels: ClassVar[bool] = False  # whether the learner takes images
    action_heads: ClassVar[bool] = False  # whether it can have one head for each part of an action

    env_id: str = "simple_spread"
    """an environment's name (simple_spread, cooperative_pong, pong, simple_tag) or import path (my.env, my.env:make)"""
    env_kwargs: Keywords = field(default_factory=dict)
    """arguments for the environment, as NAME=VALUE pairs or one JSON object"""
    seed: Natural = 1
    """seed of the environments and the agents"""
    total_timesteps: Count | None = None
    """length of the run; a timestep is one step of one environment, in which every agent acts"""
    frame_stack: Frames = 4
    """how many of the latest observations an agent sees"""
    frame_skip: Frames | None = None
    """frames that each action is held for: 4 on Atari, else 1"""
    clip_rewards: bool | None = None
    """clip each step's reward to ±1: on in the dissertation's Simple Spread and on Atari, except Pong and Boxing"""
    adapter_rules: Annotated[int, make_integer_spec(1, 2)] | None = None
    """how your own environment is adapted: 2, or 1 for grey 84×84 frames and no reward to an agent that is not acting"""
    composite_spaces: Literal["team", "single"] | None = None
    """for a Gymnasium environment with Tuple or Dict spaces and one reward: an agent for each part, or a single agent"""
    action_bins: Annotated[int, make_integer_spec(2, 1024)] = 11
    """evenly spaced levels in each dimension of a continuous action"""
    shaping_timesteps: Natural | None = None
    """timesteps over which a shaped reward, such as Overcooked's, falls to 0: half of the run; 0 leaves it out"""
    num_envs: Size = 16
    """number of parallel environments"""
    num_steps: Count = 256
    """steps of each environment in a rollout"""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """type of the large matrix products; auto is bfloat16 where the hardware has it"""
    init_from: str | None = None
    """start from the weights of the run in this directory; {seed} in its path stands for --seed"""
    origin: tyro.conf.Suppress[dict[str, Any] | None] = None  # the record of the run that --init-from names
    partners: Annotated[tuple[str, ...], tyro.conf.arg(metavar="RUN ...")] = ()
    """train with frozen agents of these runs and their snapshots, drawn for each episode; {seed} stands for --seed"""
    train_agents: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """with --partners, the agents that learn; by default each agent learns, in environments of its own"""
    partner_scripts: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH ...")] = ()
    """your own copies of a training script, to play the partners whose actors they changed"""
    trust_scripts: bool = False
    """execute the script in a partner's run directory to play it; it can run arbitrary code"""
    partner_pool: tyro.conf.Suppress[dict[str, Any] | None] = None  # the record of the runs that --partners names

    stop_at: Count | None = None
    """stop after this many timesteps of the full schedule; raise it or leave it out to resume"""
    snapshots: Annotated[int, make_integer_spec(0, 1000)] = 0
    """save the actors at this many evenly spaced points of the full schedule"""
    run_dir: str | None = None
    """the run directory, runs/{env_id}__{exp_name}__{seed}__{time} by default; give it again to resume"""
    exp_name: str | None = None
    """name of the experiment, by default its regularisers'"""
    checkpoint_seconds: Weight = 180
    """time between checkpoints"""
    cuda: bool = True
    """use a GPU if there is one; given explicitly, fail without one"""
    cuda_graphs: bool = True
    """on a GPU, record acting and updating once and replay them; turn off to print or debug inside them"""
    cpu_graphs: bool = True
    """on a CPU, do the same for small networks, wherever a replay gives the same results"""
    fused: bool = False
    """on a GPU, use Triton kernels and compiled code wherever they match the plain code; not yet tried on a real GPU"""
    torch_deterministic: bool = True
    """ask cuDNN for deterministic algorithms"""
    threads: Size | None = None
    """cores to use for agents, emulators and environment workers: OMP_NUM_THREADS if set, else all"""
    rom_path: str | None = None
    """a directory that AutoROM filled, to use instead of the ROMs that ale-py ships"""
    track: bool = False
    """mirror the run to Weights & Biases"""
    wandb_project_name: str = "decentralised-ppo"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    print_config: tyro.conf.FlagCreatePairsOff[bool] = False
    """print the run's settings and options as JSON, with the defaults filled in, and exit without training"""

    @property
    def script(self) -> str:
        """The kind of script, which a copy shares with its original."""
        return "ppo_decentralised_pixel" if self.pixels else "ppo_decentralised_ram"

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        return (self.total_timesteps or 0) // self.batch_size

    def game_spec(self, device: torch.device | str = "cpu") -> GameSpec:
        saved_config = earlier_config(self)
        has_one_agent = saved_config is not None and len(saved_config["agents"]) == 1  # so a resume needs no flag
        return GameSpec(
            env_id=self.env_id,
            env_kwargs=self.env_kwargs,
            frame_skip=self.frame_skip or 1,
            adapter_rules=self.adapter_rules or 1,
            pixels=self.pixels,
            num_envs=self.num_envs,
            threads=self.threads or 1,
            rom_path=self.rom_path,
            device=torch.device(device),
            action_bins=self.action_bins,
            action_heads=self.action_heads,
            shaping_timesteps=self.shaping_timesteps or 0,
            composite_spaces=self.composite_spaces or ("single" if has_one_agent else None),
        )


@dataclass
class PixelRunArgs(RunArgs):
    """The flags of a learner that takes images."""

    pixels: ClassVar[bool] = True

    env_id: str = "cooperative_pong"
    """an environment's name (cooperative_pong, pong, pistonball) or import path (my.env, my.env:make)"""


def earlier_config(args: RunArgs) -> RunConfig | None:
    """Read the config of the run that this command resumes, if there is one."""
    run_directory = Path(os.path.expanduser(args.run_dir)) if args.run_dir else None
    return read_config(run_directory) if run_directory and os.path.exists(run_directory / "config.json") else None


def get_default_timesteps(env_id: str) -> int:
    if env_id in DISSERTATION_ENVS:
        return DISSERTATION_ENVS[env_id][0]
    return 200_000 if env_id in MATRIX_GAMES else 10_000_000


def get_default_clip_rewards(args: RunArgs) -> bool:
    if args.env_id == "simple_spread":  # with more agents or a frame skip, most rewards would be clipped to −1
        return args.env_kwargs.get("N", 2) == 2 and args.frame_skip == 1
    return DISSERTATION_ENVS[args.env_id][1] if args.env_id in DISSERTATION_ENVS else is_atari(args.env_id)


def get_default_recipe(args: RunArgs) -> str:
    """Return `source` for the dissertation's environments and for Atari, else `tuned`."""
    env_id = find_env(args.env_id)[0]
    if env_id == "simple_spread":
        return "source" if args.env_kwargs.get("N", 2) == 2 else "tuned"
    return "source" if env_id in DISSERTATION_ENVS or is_atari(env_id) else "tuned"


def complete_args(args: RunArgs, argv: Sequence[str], method: str) -> None:
    """Validate a run's flags, and fill in every default that does not need a running environment.

    This is the last step of parsing. With --print-config it prints the result and exits, as --help does.
    """
    args.env_id, saved_config = find_env(args.env_id)[0], earlier_config(args)
    args.total_timesteps = args.total_timesteps or get_default_timesteps(args.env_id)
    args.frame_skip = args.frame_skip or (4 if is_atari(args.env_id) else 1)
    defaults = {"clip_rewards": get_default_clip_rewards(args), "adapter_rules": 1 if is_built_in(args.env_id) else 2}
    defaults["shaping_timesteps"] = args.total_timesteps // 2 if has_shaped_reward(args.env_id) else 0
    for name, default in defaults.items():
        if getattr(args, name) is None:  # a run keeps the default that it began with
            setattr(args, name, saved_config["settings"].get(name, default) if saved_config else default)
    if args.batch_size > MAX_ROLLOUT_TIMESTEPS:
        raise Stop(f"--num-envs × --num-steps is {args.batch_size:,}; lower it to {MAX_ROLLOUT_TIMESTEPS:,} or less")
    if not args.num_updates:
        raise Stop(f"--total-timesteps must be at least one rollout, --num-envs × --num-steps = {args.batch_size:,}")
    if ("--cuda" in argv or "--cuda-graphs" in argv) and not (args.cuda and has_usable_gpu()):
        raise Stop("--cuda and --cuda-graphs need a working GPU, and none is in use; leave them out to train on the CPU")
    if args.track and not importlib.util.find_spec("wandb"):
        raise Stop("--track needs Weights & Biases: pip install wandb")
    if args.stop_at is not None and args.stop_at < args.batch_size:
        raise Stop(f"--stop-at must be at least one rollout, --num-envs × --num-steps = {args.batch_size:,}")
    if args.snapshots > args.num_updates:
        raise Stop(f"--snapshots {args.snapshots} is more than the run's {args.num_updates:,} updates; lower it")
    if args.init_from:
        args.init_from = os.path.expanduser(args.init_from.replace("{seed}", str(args.seed)))
        args.origin = find_origin(args.init_from, saved_config)
    resolve_partners(args, saved_config)

    args.exp_name = args.exp_name or method
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    args.run_dir = os.path.expanduser(args.run_dir or os.path.join("runs", re.sub(r"[^\w.=+-]", "_", name)))
    args.threads = args.threads or get_default_thread_count()
    if args.print_config:
        print(json.dumps(describe_flags(args), indent=2), flush=True)
        raise SystemExit(0)


def describe_args(args: RunArgs) -> dict[str, Any]:
    """Return the flags as config.json stores them."""
    flags = json.loads(json.dumps(asdict(args), default=str), parse_constant=lambda _: None)  # JSON has no infinity
    origin, pool = flags.pop("origin"), flags.pop("partner_pool")
    del flags["print_config"]
    settings = {name: value for name, value in flags.items() if name not in OPTIONS}
    settings |= {"partners": pool and pool["name"], "train_agents": flags["train_agents"] or None}
    return {
        "script": args.script,
        "settings": complete_settings(settings | {"init_from": origin and origin["name"]}),
        "options": {name: flags[name] for name in sorted(OPTIONS) if name in flags},
        "init_from": origin,
        "partners": pool,
    }


def describe_flags(args: RunArgs) -> dict[str, Any]:
    """Return what --print-config prints: `describe_args(args)`, with the names of all `flags` and of the `switches` among them.

    A switch is turned off by --no-NAME. Every other flag takes a value.
    """
    hints = get_type_hints(type(args), include_extras=True)
    markers = {field.name: getattr(hints[field.name], "__metadata__", ()) for field in fields(args)}
    flags = [name for name in markers if tyro.conf.Suppress not in markers[name]]
    booleans = [name for name in flags if getattr(hints[name], "__origin__", hints[name]) is bool]
    switches = [name for name in booleans if tyro.conf.FlagConversionOff not in markers[name]]
    return describe_args(args) | {"flags": flags, "switches": switches}
