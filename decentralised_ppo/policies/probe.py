"""The probe in each checkpoint and snapshot: a few inputs, the agents' outputs for them, and any change to their networks.

The identity of code selects the script that plays a run. A probe then catches what the code does not show, such as a change
to a library. Shapes: T steps, N environments, A agents.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from decentralised_ppo.common.seeding import make_agent_generator
from decentralised_ppo.common.tensors import gumbel
from decentralised_ppo.games import Seat, Step, View
from decentralised_ppo.policies.actor_changes import describe_changes
from decentralised_ppo.storage.code_hash import is_library_module, is_stock_class

STEP_COUNT, ENV_COUNT = 7, 2
TOLERANCE = 1e-4  # of the outputs' error, relative to their norm

Probe = dict[str, Any]


@contextmanager
def _seed_global_rng() -> Iterator[None]:
    """A network with dropout then gives the same outputs each time, and training's random stream is left as it was."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def _select_frames(observations: Tensor) -> Tensor:
    """[any number, ...] to [T, N, ...]."""
    return observations[torch.arange(STEP_COUNT * ENV_COUNT) % len(observations)].cpu().unflatten(0, (STEP_COUNT, ENV_COUNT))


def _make_keep(shape: Sequence[int]) -> Tensor:
    """[T, N, ...]: an episode begins at the first step, and another in the last environment."""
    keep = torch.ones(shape, dtype=torch.bool)
    keep[0] = False
    keep[-2, -1] = False
    return keep


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= TOLERANCE * expected.norm())


# --------------------------------------------------- A script's agent ---------------------------------------------------


def _run_player(player_type: Any, actor: nn.Module, args: Any, seat: Seat, frames: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """The actor is on a CPU, in float32. In the last environment an action is masked, and the agent waits for a step."""
    keep = _make_keep(frames.shape[:2])
    masks = torch.ones_like(noise, dtype=torch.bool)
    masks[2, -1, ..., 1:2] = False
    moving = torch.ones_like(keep)
    moving[3, -1] = False
    with _seed_global_rng():
        player = player_type(actor, args, seat, frames.shape[1])
        outputs = [player.act(View(frames[t], keep[t], masks[t], moving[t]), noise[t]) for t in range(len(frames))]
    logits = torch.stack([output.logits for output in outputs]).clamp(min=-1e4)  # so that no mask gives an infinity
    return {"logits": logits * masks, "action": torch.stack([output.action for output in outputs])}


def _describe_actor(player_type: Any, actor: nn.Module, args: Any, seat: Seat) -> Probe:
    """How the agent differs from the one that its script's `make_actor` and `Player` give."""
    modules = (sys.modules.get(kind.__module__) for kind in (type(args), player_type))
    script: Any = next((module for module in modules if hasattr(module, "make_actor") and hasattr(module, "Player")), None)
    if script is None:
        return {}
    if player_type is not script.Player:
        return {"unreproducible": f"it played through {player_type.__name__}, not Player"}
    with _seed_global_rng():
        new_actor = script.make_actor(args, seat, make_agent_generator(args.seed, seat.number))
    classes = {player_type, *(type(module) for module in new_actor.modules())}
    are_stock = all(is_stock_class(kind) for kind in classes if not is_library_module(kind.__module__))
    return describe_changes(actor, new_actor) | {"stock_classes": are_stock}


def make_probe(player_type: Any, actor: nn.Module, args: Any, seat: Seat, seen: Tensor) -> Probe:
    """The inputs are frames from `seen` [any number, ...], and in the last environment shuffled copies of them."""
    generator, frames = torch.Generator().manual_seed(0), _select_frames(seen)
    values = frames[:, -1].flatten()
    frames[:, -1] = values[torch.randperm(len(values), generator=generator)].view_as(frames[:, -1])
    frames[0, -1] = 255 if frames.dtype == torch.uint8 else 1  # in case all frames are blank
    noise = gumbel((STEP_COUNT, ENV_COUNT, *seat.logits_shape), generator)
    changes = _describe_actor(player_type, actor, args, seat)  # first, since acting may change the actor's attributes
    return {"frames": frames, "noise": noise, **_run_player(player_type, actor, args, seat, frames, noise), **changes}


def passes_probe(player_type: Any, actor: nn.Module, args: Any, seat: Seat, probe: Probe) -> bool:
    """Whether `actor`, played by `player_type`, gives the outputs that `probe` recorded."""
    actual = _run_player(player_type, actor, args, seat, probe["frames"], probe["noise"])
    return _is_close(actual["logits"], probe["logits"]) and torch.equal(actual["action"], probe["action"])


# ---------------------------------------------------- A baseline's team ----------------------------------------------------


def _run_team(team_type: Any, args: Any, networks: dict[str, Tensor], probe: Probe) -> tuple[Any, Tensor]:
    """The players, and the logits or Q-values of all legal actions. In the last environment an agent waits for a step."""
    actions, outputs = probe["actions"], []  # actions: [T, N, A]
    keep = _make_keep(actions.shape)
    present, score, done = torch.ones_like(keep), torch.zeros(keep[0].shape), ~keep[..., 0]
    present[1, -1, -1] = False
    steps = [Step([frames[t] for frames in probe["frames"]], present[t], score, keep[t], done[t]) for t in range(len(actions))]
    with _seed_global_rng():
        players = team_type.load_players(args, networks, steps[0], probe["num_actions"])
        for step, step_actions in zip(steps, actions):
            values, legal, _ = players.observe(step)
            outputs.append(values[legal])
            players.actions = step_actions
    return players, torch.cat(outputs)


def make_team_probe(team: Any, networks: dict[str, Tensor], step: Step, num_actions: Sequence[int]) -> Probe:
    """The inputs are random actions, and the frames of `step` with some noise."""
    generator = torch.Generator().manual_seed(0)
    frames = [_select_frames(observations) for observations in step.frames]
    frames = [clean + torch.randint(2, clean.shape, generator=generator, dtype=clean.dtype) for clean in frames]
    actions = torch.stack([torch.randint(count, (STEP_COUNT, ENV_COUNT), generator=generator) for count in num_actions], -1)
    probe = {"frames": frames, "actions": actions, "num_actions": list(num_actions), "greedy": type(team).greedy}
    players, outputs = _run_team(type(team), team.args, networks, probe)
    changes = describe_changes(team.policy, players.policy)
    return probe | changes | {"outputs": outputs}


def passes_team_probe(team_type: Any, args: Any, networks: dict[str, Tensor], probe: Probe) -> bool:
    """Whether `networks`, played by `team_type`, give the outputs that `probe` recorded."""
    return _is_close(_run_team(team_type, args, networks, probe)[1], probe["outputs"]) and team_type.greedy == probe["greedy"]
