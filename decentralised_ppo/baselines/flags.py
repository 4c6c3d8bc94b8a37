"""The flags that every baseline has, and their parser."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from decentralised_ppo.baselines import FAMILIES, FAMILY_BY_ALGORITHM
from decentralised_ppo.command_line import Count, Fraction, Frames, read_flags
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec
from decentralised_ppo.games.matrix import MATRIX_GAMES
from decentralised_ppo.games.registry import LEE_PREFIX, find_env, is_atari
from decentralised_ppo.training import RunArgs
from decentralised_ppo.training.flags import complete_args, earlier_config

DEFAULT_TIMESTEPS = 6_000_000


@dataclass
class BaselineArgs(RunArgs):
    algorithm: str = ""
    env_id: str = "lee_simple_reference"
    """lee_simple_reference, lee_simple_tag, lee_space_invaders, lee_pong, or any environment of the RAM script"""
    total_timesteps: Count | None = None
    """length of the run: 6e6, except in a matrix game; a timestep is one step of one environment, in which every agent acts"""
    frame_stack: Frames = 1
    """how many of the latest observations an agent sees"""
    exp_name: str | None = None
    """name of the experiment, by default its algorithm's"""
    gamma: Fraction = 0.99
    """discount factor"""
    share_parameters: bool | None = None
    """one network for all agents: on where their observations and actions are alike in size"""
    agent_indicator: bool | None = None
    """add the agent's one-hot index to its input: on with shared parameters, except in Simple Reference and Space Invaders"""
    standardise_obs: bool | None = None
    """standardise each feature by its mean and standard deviation in random play: on for Atari"""
    global_state: bool | None = None
    """give a central critic or mixer the environment's global state too: on where there is one, except in the lee_ ones"""
    allow_rivalry: bool = False
    """let QMIX, COMA and CommNet maximise the agents' mean reward even where one gains as another loses"""

    @property
    def script(self) -> str:
        return f"baselines/{FAMILY_BY_ALGORITHM[self.algorithm.lower()]}"

    @property
    def base_env_id(self) -> str:
        """`env_id` without the prefix of the study's environments."""
        return self.env_id.removeprefix(LEE_PREFIX)

    @property
    def uses_atari(self) -> bool:
        return self.base_env_id in ("space_invaders", "pong") or is_atari(self.env_id)

    @property
    def episode_steps(self) -> int:
        """The paper's episode length for this kind of environment."""
        return 200 if self.uses_atari else 25

    @property
    def has_central_critic(self) -> bool:
        """Whether the algorithm has a critic or a mixer that reads `Rollout.global_state`."""
        return False

    def game_spec(self, device: torch.device | str = "cpu") -> GameSpec:
        return replace(super().game_spec(device), with_state=self.has_central_critic and self.global_state is not False)

    def compute_rewards(self, scores: Tensor) -> Tensor:
        """Convert the environment's unclipped rewards to those used in training."""
        return scores.clamp(-1, 1) if self.clip_rewards else scores

    def resolve(self) -> None:
        """Fill in the defaults that depend on the algorithm, and validate the flags against each other."""


@dataclass
class QArgs(BaselineArgs):
    """The flags of the methods that learn Q-values."""

    centre_values: bool = True
    """subtract the value of random play from every Q-value, which leaves the ranking of policies unchanged"""


def resolve_global_state(args: BaselineArgs) -> None:
    """Fill in `global_state`, or leave it None for the team to set once it knows whether the environment has a state."""
    if args.global_state and not args.has_central_critic:
        raise Stop(f"--global-state is for a central critic or mixer, and {args.algorithm} has neither; leave it out")
    if args.global_state is None and (config := earlier_config(args)):
        args.global_state = config["settings"].get("global_state")
    if args.global_state is None and (args.env_id.startswith(LEE_PREFIX) or not args.has_central_critic):
        args.global_state = False


def parse(kind: type[BaselineArgs], family: str, argv: Sequence[str]) -> Any:
    """Parse `argv` into the dataclass `kind`. --algorithm must name an algorithm of `family`."""
    args = read_flags(kind, argv)
    if (actual_family := FAMILY_BY_ALGORITHM.get(algorithm := args.algorithm.lower())) != family:
        advice = f"run it with {actual_family}.py" if actual_family else f"choose from {', '.join(FAMILIES[family]).lower()}"
        raise Stop(f"--algorithm {args.algorithm!r} is not in {family}.py; {advice}")
    if "--cuda-graphs" in argv:
        raise Stop("--cuda-graphs is for the two main scripts; leave it out")
    (args.algorithm,) = (name for name in FAMILIES[family] if name.lower() == algorithm)
    args.env_id, args.cuda_graphs = find_env(args.env_id)[0], False
    args.standardise_obs = args.uses_atari if args.standardise_obs is None else args.standardise_obs
    if args.env_id not in MATRIX_GAMES:
        args.total_timesteps = args.total_timesteps or DEFAULT_TIMESTEPS
    resolve_global_state(args)
    args.resolve()
    complete_args(args, argv, algorithm)
    return args
