"""The part of a script's `Team` that is not the method: its environments, its saved weights and its graph capture."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from decentralised_ppo.common.seeding import make_agent_generator
from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.games import Games, Seat, Step, game_seeds
from decentralised_ppo.policies.probe import make_probe
from decentralised_ppo.storage.migrations import migrate_keys
from decentralised_ppo.training.checkpointing.attributes import load_attributes, load_module
from decentralised_ppo.training.flags import MAX_ROLLOUT_BYTES
from decentralised_ppo.training.hardware import Hardware, remove_optimisations
from decentralised_ppo.training.learner import Learner, Occasion
from decentralised_ppo.training.method_flags import expand_agent_settings
from decentralised_ppo.training.rollout_capture import capture_rollout

MIN_THREADED_WORK = 4e7  # environments × an actor's parameters; below that, a step takes less time than waking a thread


def agent_generator(seed: int, seat: Seat) -> torch.Generator:
    """Return an agent's own random generator. It is on the CPU, so that a run can change device."""
    return make_agent_generator(seed, seat.number)


def to_floats(metrics: Sequence[Mapping[str, Any]]) -> list[dict[str, float]]:
    """Convert each agent's metrics to floats, with one GPU synchronisation for all of them."""
    tensors = [value for each in metrics for value in each.values() if isinstance(value, Tensor)]
    if non_scalars := [name for each in metrics for name, value in each.items() if math.prod(np.shape(value)) != 1]:
        raise Stop(f"the metric {non_scalars[0]} is not one number; log its mean")
    numbers = iter(torch.stack([tensor.detach().reshape(()).float() for tensor in tensors]).tolist() if tensors else [])
    return [
        {name: next(numbers) if isinstance(value, Tensor) else float(value) for name, value in each.items()} for each in metrics
    ]


class DetachedCopyMode(TorchFunctionMode):
    """Makes `copy.deepcopy` detach non-leaf tensors, such as an output that a network stores, instead of raising."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def get_modules(agent: Any) -> dict[str, nn.Module]:
    return {name: value for name, value in vars(agent).items() if isinstance(value, nn.Module)}


class BaseTeam(Learner):
    """Resets the environments. A subclass constructs `agents`, one for each of `seats`, or passes their `agent_type`.

    An agent has an `actor`, a `player` that acts with it, and a `buffer`.
    """

    def __init__(
        self, args: Any, games: Games, hardware: Hardware, agent_type: Any = None, regularisers: Mapping[str, Any] = {}
    ) -> None:
        self.args = args = expand_agent_settings(args, regularisers, len(games.agents))
        self.games, self.hardware = games, hardware
        for name in dict.fromkeys(args.regulariser):
            if regularisers[name].measure and regularisers[name].shift is None and args.shift_logprobs:
                logger.warning(f"{name} shifts the log-probs by Ω. To choose, give its Regulariser shift=True or shift=False.")
        self.step = games.reset(game_seeds(args.seed, args.num_envs))
        hardware.fuser.fuse_games(games)
        rollout_bytes = sum(frames.nbytes for frames in self.step.frames) * args.frame_stack * args.num_steps
        if rollout_bytes > MAX_ROLLOUT_BYTES:
            limit = f"{rollout_bytes / 2**30:.1f} GiB of observations, and the limit is {MAX_ROLLOUT_BYTES // 2**30}"
            raise Stop(f"a rollout would hold {limit}; lower --num-envs, --num-steps or --frame-stack")
        # Small matrix products gain little from more threads, so each agent gets its own cores.
        torch.set_num_threads(max(hardware.threads.count // len(games.agents), 1))
        self.seats = games.seats(self.step)
        self.agents = [agent_type(args, seat, hardware, games.take_turns) for seat in self.seats if agent_type]
        self.act_on_threads = False

    def accelerated(self, act: Callable[..., Any], play: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return both functions, captured. A GPU records all of `play` if the environments are tensor code, else `act`."""
        work = self.args.num_envs * sum(parameter.numel() for parameter in self.agents[0].actor.parameters())
        self.act_on_threads = work > MIN_THREADED_WORK
        return capture_rollout(self, act, play)

    def list_rollout_buffers(self) -> list[Any]:
        return [agent.buffer for agent in self.agents]

    def snapshot(self) -> dict[str, Any]:
        agents = []
        for agent, seat, frames in zip(self.agents, self.seats, self.step.frames):
            # An actor may refer to these, as through a hook that is a method of its agent.
            shared = {id(value): value for value in (self, agent, self.hardware, self.games)}
            with DetachedCopyMode():
                actor = copy.deepcopy(agent.actor, shared)
            probe = make_probe(type(agent.player), remove_optimisations(actor), self.args, seat, frames)
            agents.append({"actor": agent.actor.state_dict(), "probe": probe})
        return {"agents": agents}

    def state(self, occasion: Occasion) -> dict[str, Any]:
        weights = [{name: module.state_dict() for name, module in get_modules(agent).items()} for agent in self.agents]
        return {"agents": [modules | policy for modules, policy in zip(weights, self.snapshot()["agents"])]}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if "attributes" not in checkpoint:
            self.start_from(checkpoint)  # a user may have edited these weights in the file
            return
        load_attributes([self], checkpoint["attributes"]["team"], checkpoint, self.hardware.device)
        for agent, saved in zip(self.agents, checkpoint["attributes"]["agents"], strict=True):
            load_attributes([agent, agent.player], saved, checkpoint, self.hardware.device)

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        if len(checkpoint["agents"]) != len(self.agents):
            raise RuntimeError(f"it has {len(checkpoint['agents'])} agents, and this game has {len(self.agents)}")
        for agent, saved in zip(self.agents, checkpoint["agents"]):
            modules = get_modules(agent)
            for name, state in migrate_keys(saved, modules).items():
                if name in modules:
                    load_module(modules[name], state)

    def find_non_finite(self, metrics: Sequence[dict[str, float]]) -> str | None:
        for agent, seat, agent_metrics in zip(self.agents, self.seats, metrics):
            names = [name for name, value in agent_metrics.items() if not math.isfinite(value)]
            weights = [weight for module in get_modules(agent).values() for weight in module.parameters()]
            if names or not nn.utils.get_total_norm(weights).isfinite():
                return f"{', '.join(names) or 'weights'} for {seat.name}"
        return None


def cut_episodes(steps: Sequence[Step], seat: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return agent `seat`'s truncations in `steps[1:]`: step indices [C], environment indices [C], last frames [C, ...]."""
    truncations = []
    for t, step in enumerate(steps[1:]):
        if step.last_frames and len(env_indices := step.cut[:, seat].nonzero()[:, 0]):
            truncations.append((torch.full_like(env_indices, t), env_indices, step.last_frames[seat][env_indices]))
    if not truncations:
        return None
    step_indices, env_indices, frames = (torch.cat(parts).to(device) for parts in zip(*truncations))
    return step_indices, env_indices, frames
