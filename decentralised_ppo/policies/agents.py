"""A run's agents, ready to play: a script's, each with its actor, or a baseline's, which are one team's policy.

Shapes: N environments, A agents, K actions; with P heads, actions and noise have that axis too. Both kinds run as written, on
the CPU in float32.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from decentralised_ppo.games import Seat, Step, View, game_seeds
from decentralised_ppo.policies.actor_changes import restore_attributes

SEED_STREAM = 2**62  # training numbers its streams of environment seeds by update, and never gets this far

Noise = Mapping[int, Tensor]  # Gumbel noise [N, K], by agent index


def make_action_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(game_seeds(seed, 1, SEED_STREAM + 1)[0])


class Act(Protocol):
    """Some of a run's agents, in N environments."""

    players: Any  # holds their hidden states

    def __call__(self, step: Step, views: Sequence[View], last_actions: Tensor, noise: Noise) -> dict[int, Tensor]:
        """Return actions [N] by agent index, given all agents' `last_actions` [N, A]. One that is waiting may be left out."""


@dataclass
class ScriptAct:
    players: dict[int, Any]  # the script's `Player`, by agent index

    @torch.inference_mode()
    def __call__(self, step: Step, views: Sequence[View], last_actions: Tensor, noise: Noise) -> dict[int, Tensor]:
        acting_indices = [n for n in self.players if (moving := views[n].moving) is None or moving.any()]
        return {n: self.players[n].act(views[n], noise[n]).action for n in acting_indices}


@dataclass
class BaselineAct:
    """The policy runs for all agents, since CommNet's exchange messages. Only those in `num_actions` are played."""

    players: Any
    num_actions: dict[int, int]  # by agent index
    samples_actions: bool
    has_learned_to_wait: bool  # as under `adapter_rules` 2; under 1, only `load_policy` leaves agents out

    @torch.inference_mode()
    def __call__(self, step: Step, views: Sequence[View], last_actions: Tensor, noise: Noise) -> dict[int, Tensor]:
        players = self.players
        players.actions, memory = last_actions, {"obs": players.obs, "state": players.state}
        outputs = players.observe(step)[0]  # [N, A, the largest K]
        if not self.has_learned_to_wait and any(view.moving is not None for view in views):
            for name, before in memory.items():
                setattr(players, name, torch.where(step.present[..., None], getattr(players, name), before))
        return {n: (outputs[:, n, :count] + noise[n] * self.samples_actions).argmax(1) for n, count in self.num_actions.items()}


@dataclass
class ScriptAgents:
    script: Any
    args: Any
    seats: Sequence[Seat]
    is_stock: bool  # whether the acting code is the stock script's, and training changed no attribute of an actor
    actors: Sequence[nn.Module]

    def make_act_function(self, agent_indices: Sequence[int], first: Step) -> Act:
        """Return the `Act` of these agents, with new hidden states, in the environments that begin with `first`."""
        env_count = len(first.done)
        return ScriptAct({n: self.script.Player(self.actors[n], self.args, self.seats[n], env_count) for n in agent_indices})


@dataclass
class BaselineAgents:
    script: Any
    args: Any
    seats: Sequence[Seat]
    is_stock: bool  # whether the acting code is the stock baseline's
    networks: dict[str, Tensor]
    probe: dict[str, Any]
    templates: dict[int, Any] = field(default_factory=dict)  # players to copy, by number of environments

    def make_players(self, first: Step) -> Any:
        if (count := len(first.done)) not in self.templates:
            num_actions = [seat.num_actions for seat in self.seats]
            self.templates[count] = self.script.Team.load_players(self.args, self.networks, first, num_actions)
            restore_attributes(self.templates[count].policy, self.probe)
        policy = self.templates[count].policy
        return copy.deepcopy(self.templates[count], {id(policy): policy})

    def make_act_function(self, agent_indices: Sequence[int], first: Step) -> Act:
        num_actions = {n: self.seats[n].num_actions for n in agent_indices}
        return BaselineAct(self.make_players(first), num_actions, not self.script.Team.greedy, self.args.adapter_rules > 1)


Agents = ScriptAgents | BaselineAgents
