"""What any learner needs around its method. The names here are the interface that scripts and their copies rely on."""

from decentralised_ppo.command_line import Count, Finite, Fraction, Natural, Positive, Size, SizeOrZero, Weight
from decentralised_ppo.common.tensors import (
    as_float,
    clip_gradients,
    discounted_sums,
    explained_variance,
    first_conv2d,
    gradient_norm,
    gumbel,
    in_parts,
    masked,
    overwrite,
    set_learning_rate,
    stacked,
)
from decentralised_ppo.errors import Stop, command
from decentralised_ppo.training.flags import PixelRunArgs, RunArgs
from decentralised_ppo.training.hardware import Hardware, in_run_precision
from decentralised_ppo.training.logs import Outcomes
from decentralised_ppo.training.method_flags import Kappas, Names, RecipeArgs, Xis, read_args
from decentralised_ppo.training.run import Run
from decentralised_ppo.training.team import BaseTeam, agent_generator, cut_episodes, to_floats
from decentralised_ppo.training.turns import keep_own_moves

__all__ = [
    "BaseTeam",
    "Count",
    "Finite",
    "Fraction",
    "Hardware",
    "Kappas",
    "Names",
    "Natural",
    "Outcomes",
    "PixelRunArgs",
    "Positive",
    "RecipeArgs",
    "Run",
    "RunArgs",
    "Size",
    "SizeOrZero",
    "Stop",
    "Weight",
    "Xis",
    "agent_generator",
    "as_float",
    "clip_gradients",
    "command",
    "cut_episodes",
    "discounted_sums",
    "explained_variance",
    "first_conv2d",
    "gradient_norm",
    "gumbel",
    "in_parts",
    "in_run_precision",
    "keep_own_moves",
    "masked",
    "overwrite",
    "read_args",
    "set_learning_rate",
    "stacked",
    "to_floats",
]
