"""Parsing the flags of a PPO script: a regulariser for each agent, and sizes that must divide each other."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from decentralised_ppo.command_line import make_number_spec, read_flags
from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.migrations import CHANGED_DEFAULTS, EARLIER_RECIPES
from decentralised_ppo.training.flags import complete_args, earlier_config, get_default_recipe

Names = Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--regularizer"], metavar="NAME ...")]
Xis = Annotated[tuple[float, ...], make_number_spec("finite numbers", math.isfinite, many=True)]
Kappas = Annotated[tuple[float, ...], make_number_spec("numbers above 0, or inf for no clip", lambda x: x > 0, many=True)]


@dataclass
class RecipeArgs:
    """The flags that choose the defaults of a PPO script's other flags."""

    recipe: Literal["source", "tuned"] | None = None
    """the defaults: source is the dissertation's, shown here and used on its environments and Atari; else TUNED"""
    recipe_version: Literal[1, 2] | None = None
    """1 gives the tuned recipe of releases 0.3 to 0.7; a run or a study keeps the version that it began with"""


def read_args[Flags](
    args_type: type[Flags], argv: Sequence[str], regularisers: Mapping[str, Any], tuned: Mapping[str, Any]
) -> Flags:
    """Parse and validate a script's flags, and fill in every default that does not need a running environment."""
    args: Any = read_flags(args_type, argv)
    saved_config = earlier_config(args)  # a resumed run keeps the defaults that it began with
    saved_settings = saved_config["settings"] if saved_config else {}
    recipe = args.recipe or saved_settings.get("recipe") or get_default_recipe(args)
    latest_version = tuned.get("recipe_version", 1) if recipe == "tuned" else 1
    version = min(getattr(args, "recipe_version", 1) or saved_settings.get("recipe_version", latest_version), latest_version)
    defaults = dict(tuned if version == latest_version else EARLIER_RECIPES[version]) if recipe == "tuned" else {}
    defaults |= {name: saved_settings[name] for name in CHANGED_DEFAULTS if name in saved_settings and hasattr(args, name)}
    if defaults:
        args = read_flags(args_type, argv, default=args_type(**defaults))
    args.recipe = recipe
    if hasattr(args, "recipe_version"):
        args.recipe_version = version
    args = expand_agent_settings(args, regularisers, max(len(args.regulariser), len(args.xi), len(args.kappa), 1))
    chunk_count = args.batch_size // args.bptt_steps
    if args.num_steps % args.bptt_steps:
        raise Stop(f"--bptt-steps {args.bptt_steps} must divide --num-steps {args.num_steps}")
    if chunk_count % args.num_minibatches:
        raise Stop(
            f"--num-minibatches {args.num_minibatches} must divide the {chunk_count} chunks of --bptt-steps in a rollout"
        )
    if args.norm_adv and args.batch_size == args.num_minibatches:
        raise Stop("--num-minibatches leaves one sample in each, which cannot be normalised; lower it")
    complete_args(args, argv, "-".join(dict.fromkeys(args.regulariser)))
    return args


def expand_agent_settings(args: Any, regularisers: Mapping[str, Any], agent_count: int) -> Any:
    """Give each of `agent_count` agents its regulariser's name, signed ξ and κ.

    `args` is changed in place and returned, so that the agents see a later assignment to one of its fields.
    """
    given: dict[str, Any] = {"regulariser": args.regulariser, "xi": args.xi or (None,), "kappa": args.kappa or (None,)}
    for name, values in given.items():
        if len(values) not in (1, agent_count):
            lengths = ", ".join(f"--{name} has {len(values)}" for name, values in given.items() if len(values) != 1)
            raise Stop(f"give one value for all agents or one each: {lengths}, for {agent_count} agents")
        given[name] = values * (agent_count // len(values))
    methods = []
    for argument, xi, kappa in zip(*given.values()):
        name = re.sub(r"[\W_]+", "_", argument.lower()).strip("_")
        if name not in regularisers:
            raise Stop(f"--regulariser {argument!r} is unknown; choose from {', '.join(regularisers)}")
        method = regularisers[name]
        if method.measure is None:
            xi = kappa = None
        if xi is not None and xi < 0 < method.xi:
            negated = [
                other_name for other_name, other in regularisers.items() if other.measure is method.measure and other.xi < 0
            ]
            advice = " or use ".join(["drop the sign", *negated])
            raise Stop(f"--xi {xi} is negative but {name}'s is positive; {advice}")
        methods.append((name, method.xi if xi is None else math.copysign(xi, method.xi) + 0.0, kappa or method.kappa))
    args.regulariser, args.xi, args.kappa = zip(*methods)
    return args
