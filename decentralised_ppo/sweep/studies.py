"""The four studies of Kruger (2023), as lists of training arguments. Signs and defaults come from the training script."""

import math
from collections.abc import Sequence
from itertools import permutations, product
from typing import Any, NamedTuple

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.method_labels import EXTENSION_NAMES, METHOD_KEYS, SWITCHES
from decentralised_ppo.sweep.argv import format_flag
from decentralised_ppo.sweep.directory_names import Method, format_number
from decentralised_ppo.sweep.trainer import Trainer

UNCLIPPED_GRID = (0.001, 0.005, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25), (math.inf,)  # Table 5.2: magnitudes of ξ, and κ
CLIPPED_GRID = (0.001, 0.01, 0.05, 0.1), (20, 2)
# Table 7.1
ROUND_ROBIN_XIS = {"shannon": (0.2,), "ade": (0.2,), "ade_neg": (0.05, 0.1), "reco": (0.1,), "reco_neg": (0.1, 0.01)}
ROUND_ROBIN_KAPPA = 20
ABLATIONS = [[], ["--base-zeta", "0"], *([format_flag(f"no_{switch}")] for switch in SWITCHES)]
ABLATED_SETTINGS = ("base_zeta", *SWITCHES)
SEED_COUNTS = dict.fromkeys(("simple_spread", "simple_spread_v2", "space_invaders", "cooperative_pong"), 20)
DEFAULT_SEED_COUNT = 10  # for Pong, Boxing, and environments outside the dissertation


class MethodConfig(NamedTuple):
    """A regulariser, or None for a baseline, and the other settings that it trains with."""

    method: Method | None
    settings: dict[str, Any]


def format_method_arguments(*methods: Method) -> list[str]:
    """Return the arguments that give all agents one method, or each agent its own."""
    names, xis, kappas = zip(*methods)
    argv = ["--regulariser", *names]
    return argv if set(names) == {"base"} else [*argv, "--xi", *map(format_number, xis), "--kappa", *map(format_number, kappas)]


def list_method_names(study: str, trainer: Trainer, arguments: Sequence[str]) -> list[str]:
    """Return the canonical name of each method in `arguments`, followed by =ξ if it has its own ξ."""
    names = [
        trainer.read_config("--regulariser", name)["settings"]["regulariser"][0] + separator + xi
        for name, separator, xi in (argument.partition("=") for argument in arguments)
    ]
    excluded = {*EXTENSION_NAMES, *["base"] * (study == "ablate")}  # extensions of the dissertation run only when named
    return list(dict.fromkeys(names)) or [name for name in trainer.regularisers if name not in excluded]


def list_methods(study: str, trainer: Trainer, names: Sequence[str], xis: Sequence[str], kappas: Sequence[str]) -> list[Method]:
    """Return each named method at `xis` and `kappas`, or at the study's values where those are empty."""
    defaults = {name: Method(name, *default) for name, default in trainer.regularisers.items()}
    clipped = [name for name, default in defaults.items() if default.kappa < math.inf]
    parts = [name.partition("=") for name in names]
    if kappas and not any(name in clipped for name, _, _ in parts):
        raise Stop(f"--kappa is for {', '.join(clipped)}, and --methods has none of them")
    methods = []
    for name, separator, own_xi in parts:
        grid: tuple[Sequence[float], Sequence[float]] = (defaults[name].xi,), (defaults[name].kappa,)
        if study == "tune" and name != "base":
            grid = CLIPPED_GRID if name in clipped else UNCLIPPED_GRID
        elif study == "round-robin" and name in ROUND_ROBIN_XIS:
            grid = ROUND_ROBIN_XIS[name], (ROUND_ROBIN_KAPPA,) if name in clipped else grid[1]
        for xi, kappa in product([own_xi] if separator else xis or grid[0], kappas if kappas and name in clipped else grid[1]):
            config = trainer.read_config("--regulariser", name, "--xi", str(xi), "--kappa", str(kappa))
            methods.append(Method.from_settings(config["settings"]))
    return list(dict.fromkeys(methods))


def list_run_arguments(study: str, trainer: Trainer, configs: Sequence[MethodConfig], point: dict[str, Any]) -> list[list[str]]:
    """Return the arguments of each of the study's settings at one `point` of the grid."""
    if study == "round-robin":
        return list_pairings(trainer, configs, point)
    argvs = []
    for method, settings in configs:
        rows, settings = ABLATIONS if study == "ablate" else [[]], settings | point
        if method and method.regulariser == "base":  # the ablations do not affect it
            rows, settings = [[]], {name: value for name, value in settings.items() if name not in METHOD_KEYS}
        method_argv = format_method_arguments(method) if method else []
        argvs += [[*method_argv, *row, *trainer.format_arguments(settings)] for row in rows]
    return argvs


def list_pairings(trainer: Trainer, configs: Sequence[MethodConfig], point: dict[str, Any]) -> list[list[str]]:
    shared: dict[str, Any] = {}
    for _, settings in configs:
        if conflicts := [name for name, value in settings.items() if shared.setdefault(name, value) != value]:
            advice = "tune with one value of it, or give --best-from the subdirectory of one"
            raise Stop(f"the winners differ in {format_flag(conflicts[0])}, which both agents of a run share; {advice}")
    argv = trainer.format_arguments(shared | point)
    if (agent_count := trainer.check_config(*argv)["agent_count"]) != 2:
        raise Stop(f"a round robin needs an environment of two agents, and {trainer.env_id} has {agent_count}")
    methods = [method for method, _ in configs if method]
    pairs = [format_method_arguments(a, b) + argv for a, b in permutations(methods, 2) if a.regulariser != b.regulariser]
    if not pairs:
        raise Stop("a round robin needs two or more --methods, since no method plays itself")
    return pairs


def list_default_seeds(env_id: str, tuning_seeds: set[int]) -> list[int]:
    """Count from 1, or from the next thousand after `tuning_seeds`, so that a few more tuning seeds change nothing."""
    first_seed = (max(tuning_seeds) // 1000 + 1) * 1000 + 1 if tuning_seeds else 1
    return list(range(first_seed, first_seed + SEED_COUNTS.get(env_id, DEFAULT_SEED_COUNT)))
