"""Replay buffers, and the update loop that DQN, QMIX and MADDPG share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from decentralised_ppo.baselines.buffer_file import read_buffer, remove_buffer, save_buffer
from decentralised_ppo.baselines.flags import QArgs
from decentralised_ppo.baselines.play import Rollout
from decentralised_ppo.baselines.team import BaselineTeam, Figures
from decentralised_ppo.command_line import Count, Natural
from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.storage.run_directory import RunDirectory
from decentralised_ppo.training.learner import Occasion

BLOCK_SIZE = 256
PRIORITY_ATTRIBUTES = ("priorities", "sums", "highest")


@dataclass
class ReplayArgs(QArgs):
    num_steps: Count = 25
    """steps of each environment in a rollout"""
    buffer_size: Count = 1_000_000
    """timesteps that the replay buffer holds"""
    learning_starts: Natural = 2000
    """timesteps that the buffer must hold before learning starts"""
    train_every: Count = 100
    """timesteps played for each gradient step"""


class Replay:
    """A ring buffer on the device. Each row is `length` steps of one environment, with their initial hidden state."""

    def __init__(self, capacity: int, length: int, generator: torch.Generator) -> None:
        self.capacity, self.length, self.generator = capacity, length, generator
        self.size = self.cursor = 0

    def allocate_storage(self, example: Rollout, device: torch.device) -> None:
        """Allocate uninitialised storage. On a CPU, a page uses memory only once it is written."""
        self.items = example.map(lambda x: x.new_empty(self.capacity, *x.shape[1:], device=device))

    def add(self, steps: Rollout) -> Tensor:
        """Store a rollout, and return the indices of the rows written."""
        items = steps.map(lambda x: x.unflatten(0, (-1, self.length)).transpose(1, 2).flatten(0, 1))  # [items, length, A, ...]
        items = items._replace(states=items.states[:, :1])
        if not self.size:
            self.allocate_storage(items, items.obs.device)
        count = len(items.obs)
        rows = (self.cursor + torch.arange(count, device=items.obs.device)) % self.capacity
        for stored, new in zip(self.items, items):
            stored[rows] = new
        self.size, self.cursor = min(self.size + count, self.capacity), (self.cursor + count) % self.capacity
        return rows

    def sample(self, count: int) -> Rollout:
        """Sample [length, count, A, ...] uniformly. `states` holds only the first step's hidden state."""
        rows = torch.randint(self.size, (count,), generator=self.generator).to(self.items.obs.device)
        return self.items.map(lambda x: x.index_select(0, rows).transpose(0, 1).contiguous())

    def state(self) -> dict[str, Any]:
        # torch.save writes a slice's whole storage. DLPack gives the rows in use a storage of their own, without a copy.
        items = self.items.map(lambda x: torch.from_dlpack(x[: self.size]))
        return {"items": items._asdict(), "cursor": self.cursor}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        no_state = state["items"]["obs"][..., :0]  # the file need not have the fields of the global state
        items = Rollout(**{"global_state": no_state, "next_global_state": no_state} | state["items"])
        self.size, self.cursor = len(items.obs), state["cursor"]
        self.allocate_storage(items, device)
        for stored, saved in zip(self.items, items):
            stored[: self.size] = saved


def sample_indices(weights: Tensor, quantiles: Tensor) -> Tensor:
    """Invert the cumulative distribution of `weights` [..., n] at `quantiles` [..., m] in (0, 1]. Returns indices [..., m]."""
    sums = weights.cumsum(-1)
    return torch.searchsorted(sums, quantiles * sums[..., -1:])


class PrioritisedReplay(Replay):
    """Single steps, which each agent samples in proportion to its own last |TD error|^α (Schaul et al. 2015).

    Priorities are stored in blocks with cached sums. Sampling picks a block and then a row, for the whole batch at once.
    """

    def __init__(self, capacity: int, agents: int, alpha: float, generator: torch.Generator, device: torch.device) -> None:
        super().__init__(capacity, 1, generator)
        self.alpha, self.agent_indices = alpha, torch.arange(agents, device=device)[:, None]
        self.priorities = torch.zeros(agents, math.ceil(capacity / BLOCK_SIZE), BLOCK_SIZE, device=device)
        self.sums, self.highest = self.priorities.sum(-1), torch.ones(agents, 1, device=device)

    def set_priorities(self, rows: Tensor, priorities: Tensor) -> None:  # both [A, B]
        self.priorities.flatten(1)[self.agent_indices, rows] = priorities
        self.sums[self.agent_indices, rows // BLOCK_SIZE] = self.priorities[self.agent_indices, rows // BLOCK_SIZE].sum(-1)

    def add(self, steps: Rollout) -> Tensor:
        rows = super().add(steps)
        self.set_priorities(rows[None], self.highest.expand(-1, len(rows)))  # so that each is likely to be sampled once
        return rows

    def sample_by_priority(self, count: int, beta: float) -> tuple[Rollout, Tensor, Tensor]:
        """Returns steps [1, count, A, ...], their importance weights [count, A], and the rows to give to `update`."""
        quantiles = 1 - torch.rand(2, len(self.agent_indices), count, generator=self.generator).to(self.sums.device)
        blocks = sample_indices(self.sums, quantiles[0])  # [A, count]
        rows = (
            blocks * BLOCK_SIZE + sample_indices(self.priorities[self.agent_indices, blocks], quantiles[1, ..., None])[..., 0]
        )
        rows = rows.clamp(max=self.size - 1)  # a GPU's cumsum may rise over the empty rows, by rounding
        weights = self.priorities.flatten(1)[self.agent_indices, rows] ** -beta
        flat_indices = (rows * len(self.agent_indices) + self.agent_indices).T.flatten()
        steps = self.items.map(lambda x: x.flatten(0, 2).index_select(0, flat_indices).unflatten(0, (1, count, -1)))
        return steps, (weights / weights.amax(1, keepdim=True)).T, rows

    def update(self, rows: Tensor, errors: Tensor) -> None:  # errors: [count, A]
        priorities = (errors.T.abs().nan_to_num(0, 0) + 0.01) ** self.alpha  # `find_non_finite` stops a run that diverges
        self.highest = torch.maximum(self.highest, priorities.amax(1, keepdim=True))
        self.set_priorities(rows, priorities)

    def state(self) -> dict[str, Any]:
        return super().state() | {name: getattr(self, name) for name in PRIORITY_ATTRIBUTES}

    def restore(self, state: dict[str, Any], device: torch.device) -> None:
        super().restore(state, device)
        for name in PRIORITY_ATTRIBUTES:
            getattr(self, name).copy_(state[name])


class ReplayTeam(BaselineTeam):
    """Stores each rollout, then takes a gradient step for every --train-every timesteps in it."""

    replay: Any
    figures: tuple[str, ...]  # the names of the metrics that `train` returns

    def capacity(self, length: int) -> int:
        """Validate the buffer's flags, and return how many sequences of `length` steps it holds."""
        args = self.args
        if args.buffer_size < max(args.batch_size, args.learning_starts + length - 1):
            raise Stop(f"--buffer-size must hold a rollout of {args.batch_size:,} timesteps and --learning-starts; raise it")
        if args.num_updates * args.batch_size < max(args.learning_starts, args.train_every):
            raise Stop(
                "this run would end before it learns; raise --total-timesteps, or lower --learning-starts or --train-every"
            )
        timesteps = min(args.buffer_size, args.num_updates * args.batch_size)
        self.check_size("the replay buffer", timesteps, math.ceil(self.policy.memory / length), "--buffer-size")
        return timesteps // length

    def train(self) -> tuple[Tensor, ...]:
        """Take one gradient step on a sample, and return the metrics that `figures` names."""
        raise NotImplementedError

    def learn(self, steps: Rollout) -> Figures:
        args, history = self.args, []
        self.replay.add(self.centred(steps))
        if self.replay.size * self.replay.length >= args.learning_starts:
            for _ in range((self.timestep + args.batch_size) // args.train_every - self.timestep // args.train_every):
                self.gradient_steps += 1
                history.append(torch.stack(self.train()).detach())
        means = torch.stack(history).mean(0) if history else steps.rewards.new_full((len(self.figures),), math.nan)
        return dict(zip(self.figures, means)) | ({"epsilon": steps.rewards.new_tensor(self.epsilon())} if self.greedy else {})

    def state(self, occasion: Occasion) -> dict[str, Any]:
        self.occasion = occasion
        return super().state(occasion)

    def save_large_state(self, run_directory: RunDirectory) -> None:
        remove_buffer(run_directory.path)
        if self.occasion == "stopping":  # the generator's state changes in every rollout, so it identifies the checkpoint
            save_buffer(run_directory, self.replay.state() | {"generator": self.generator.get_state()})

    def restore(self, checkpoint: dict[str, Any]) -> str | None:
        super().restore(checkpoint)
        if not checkpoint["update"]:
            return None
        saved = read_buffer(Path(self.args.run_dir))
        if saved and torch.equal(saved["generator"], checkpoint["generator"]):
            self.replay.restore(saved, self.device)
            return None
        timesteps = self.refill_buffer(checkpoint["update"])
        self.restore_players(checkpoint)  # `Run` restores the environments
        return f"The replay buffer was not saved whole, so it was refilled with {timesteps:,} timesteps of new play."

    def refill_buffer(self, updates: int) -> int:
        """Fill the buffer to its size after `updates` updates, without training. Returns the number of timesteps collected.

        Each rollout uses the ε of the rollout that it replaces.
        """
        batch_size = self.args.batch_size
        count = min(updates, math.ceil(self.replay.capacity * self.replay.length / batch_size))
        logger.warning(f"Refilling the replay buffer with {count * batch_size:,} timesteps, which the run does not count.")
        with torch.no_grad():
            for update in range(updates - count, updates):
                self.timestep = update * batch_size
                self.replay.add(self.centred(self.rollout()[0]))
        return count * batch_size
