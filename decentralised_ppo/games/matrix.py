"""Five matrix games for two agents, batched. Shapes: N environments, K actions.

`climbing` and `penalty` are from Claus and Boutilier, "The Dynamics of Reinforcement Learning in Cooperative Multiagent
Systems" (1998), and `lever` is from Hu, Lerer, Peysakhovich and Foerster, "'Other-Play' for Zero-Shot Coordination" (2020).
`prisoners_dilemma` has the payoffs of Axelrod's tournaments, and `stag_hunt` is Rousseau's example.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.interface import Games, GameSpec, Step

MAX_ROUNDS, MIN_PENALTY = 1_000_000, -1_000_000


class MatrixRules(NamedTuple):
    make_payoffs: Callable[..., ArrayLike]  # the first agent's [K, K], by its action and then by the second agent's
    defaults: dict[str, int]  # of all --env-kwargs; those other than `rounds` go to `make_payoffs`
    is_symmetric: bool = False  # whether the second agent's payoffs are the transpose of the first's, and not the same


MATRIX_GAMES = {
    "climbing": MatrixRules(lambda: [[11, -30, 0], [-30, 7, 6], [0, 0, 5]], {"rounds": 1}),
    "penalty": MatrixRules(lambda penalty: [[10, 0, penalty], [0, 2, 0], [penalty, 0, 10]], {"rounds": 1, "penalty": -100}),
    "stag_hunt": MatrixRules(lambda penalty: [[2, penalty], [1, 1]], {"rounds": 1, "penalty": -1}, True),  # stag, hare
    "prisoners_dilemma": MatrixRules(lambda: [[3, 0], [5, 1]], {"rounds": 10}, True),  # cooperate, defect
    "lever": MatrixRules(lambda: np.diag([1] * 9 + [0.9]), {"rounds": 1}),
}


def resolve_kwargs(spec: GameSpec) -> dict[str, Any]:
    """Validate `spec`, and return its `env_kwargs` with the defaults filled in."""
    defaults, prefix = MATRIX_GAMES[spec.env_id].defaults, f"--env-id {spec.env_id}"
    if spec.pixels:
        raise Stop(f"{prefix} gives vectors, not images; train it with ppo_decentralised_ram.py")
    if spec.frame_skip != 1:
        raise Stop(f"{prefix} takes no --frame-skip; to repeat the game, give --env-kwargs rounds={spec.frame_skip}")
    if unknown := spec.env_kwargs.keys() - defaults.keys():
        raise Stop(f"{prefix} has no --env-kwargs {min(unknown)!r}; it takes {' and '.join(defaults)}")
    kwargs = defaults | spec.env_kwargs
    if type(rounds := kwargs["rounds"]) is not int or not 1 <= rounds <= MAX_ROUNDS:
        raise Stop(f"--env-kwargs rounds must be an integer from 1 to {MAX_ROUNDS:,}, not {rounds!r}")
    if type(penalty := kwargs.get("penalty", 0)) not in (int, float) or not MIN_PENALTY <= penalty <= 0:
        raise Stop(f"--env-kwargs penalty is a payoff, and must be a number from {MIN_PENALTY:,} to 0, not {penalty!r}")
    return kwargs


def make_step(frames: list[np.ndarray], score: np.ndarray, is_done: bool) -> Step:
    """As `Step.from_shared_episode` and `Step.to`, which would take most of a step's time."""
    present, keep, done = np.ones(score.shape, bool), np.full(score.shape, not is_done), np.full(len(score), is_done)
    tensors: list[Any] = list(map(torch.from_numpy, (present, score, keep, done)))
    return Step(list(map(torch.from_numpy, frames)), *tensors)


class MatrixGame(Games):
    """An episode terminates after `rounds` rounds, at the same step in all environments. Nothing is random.

    An agent observes its own last action and then the other's, both one-hot, and a flag that is 1 in the first round.
    An episode's `optimal` metric is the fraction of its rounds whose joint action had the highest total payoff.
    """

    def __init__(self, spec: GameSpec) -> None:
        rules, kwargs = MATRIX_GAMES[spec.env_id], resolve_kwargs(spec)
        self.round_count = kwargs.pop("rounds")
        payoffs = np.array(rules.make_payoffs(**kwargs), np.float32)
        self.payoffs = np.stack([payoffs, payoffs.T if rules.is_symmetric else payoffs], -1)  # [K, K, 2]
        self.is_optimal = self.payoffs.sum(-1) == self.payoffs.sum(-1).max()
        self.agents, self.num_actions = ["player_0", "player_1"], [len(payoffs)] * 2
        features = np.eye(2 * len(payoffs) + 1, dtype=np.float32)
        self.initial_frame = features[-1]
        self.frames = features[: len(payoffs), None] + features[len(payoffs) : -1]  # [K, K, 2K + 1], by own action first

    def reset(self, seeds: list[int]) -> Step:
        return self.start_episodes(np.zeros((len(seeds), 2), np.float32))

    def start_episodes(self, score: np.ndarray) -> Step:
        self.round_index, self.optimal_counts = 0, np.zeros(len(score), int)
        frames = [self.initial_frame[None].repeat(len(score), 0) for _ in self.agents]
        return make_step(frames, score, is_done=True)

    def step(self, actions: Tensor) -> Step:
        first, second = actions.numpy(force=True).T
        score = self.payoffs[first, second]
        self.round_index += 1
        self.optimal_counts += self.is_optimal[first, second]
        if self.round_index < self.round_count:
            return make_step([self.frames[first, second], self.frames[second, first]], score, is_done=False)
        if self.info_listener:
            for env_index, fraction in enumerate((self.optimal_counts / self.round_count).tolist()):
                self.info_listener(env_index, {"optimal": fraction})
        return self.start_episodes(score)

    def state(self) -> Any:
        return {"round_index": self.round_index, "optimal_counts": torch.tensor(self.optimal_counts)}

    def restore(self, state: Any) -> bool:
        self.round_index, self.optimal_counts = state["round_index"], np.array(state["optimal_counts"].tolist())
        return True

    def make_preprocessor(self) -> Any:
        from gymnasium.spaces import Box  # training has no need of Gymnasium, which is slow to import

        from decentralised_ppo.games.adapters.observations import ArrayPreprocessor, ObservationLeaf

        return ArrayPreprocessor(ObservationLeaf((), Box(0, 1, self.initial_frame.shape), "a matrix game's agent was given"))
