"""Actions as indices from 0. Shapes: P heads, K actions.

An action space has parts: each `Discrete`, and each element of a `MultiDiscrete`, `MultiBinary` or `Box`. A small discrete
space has one joint head, with an index for each combination. A continuous or large one has a head for each part.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.interface import GameSpec

MAX_JOINT_ACTIONS = 4096
MAX_HEAD_LOGITS = 65_536  # P × K
MAX_BOUND = 1e30  # some environments write float32's largest value for infinity


def list_leaves(space: Any) -> list[Any]:
    if isinstance(space, (spaces.Tuple, spaces.Dict)):
        return [leaf for child in (space.values() if isinstance(space, spaces.Dict) else space) for leaf in list_leaves(child)]
    return [space]


def list_part_values(space: Any, bin_count: int, error_prefix: str) -> list[np.ndarray]:
    """Return the values of each part of `space`. A dimension of a `Box` has `bin_count` levels, its bounds among them."""
    parts = []
    for leaf in list_leaves(space):
        if isinstance(leaf, spaces.Discrete):
            parts.append(leaf.start + np.arange(leaf.n))
        elif isinstance(leaf, spaces.MultiDiscrete):
            parts += [start + np.arange(size) for start, size in zip(leaf.start.flat, leaf.nvec.flat)]
        elif isinstance(leaf, spaces.MultiBinary):
            parts += [np.arange(2)] * math.prod(leaf.shape)
        elif not isinstance(leaf, spaces.Box):
            raise Stop(f"{error_prefix} a {type(leaf).__name__} action space; wrap it as Discrete, Box or a Dict of those")
        elif not leaf.is_bounded() or np.abs(np.array([leaf.low, leaf.high], float)).max() > MAX_BOUND:
            raise Stop(f"{error_prefix} the unbounded action space {leaf}, which cannot be cut into --action-bins; bound it")
        else:
            levels = np.linspace(np.float64(leaf.low).ravel(), np.float64(leaf.high).ravel(), bin_count, axis=1)
            parts += map(np.unique, (levels if leaf.dtype.kind == "f" else levels.round()).astype(leaf.dtype))
    return parts


def build_action(space: Any, values: Iterator[Any]) -> Any:
    """Build an element of `space` from a value for each part, in the order of `list_part_values`."""
    if isinstance(space, spaces.Discrete):
        return int(next(values))
    if isinstance(space, spaces.Tuple):
        return tuple(build_action(child, values) for child in space)
    if isinstance(space, spaces.Dict):
        return {name: build_action(child, values) for name, child in space.items()}
    return np.fromiter(values, space.dtype, count=math.prod(space.shape)).reshape(space.shape)


def flatten_nested(mask: Any) -> np.ndarray:
    if isinstance(mask, (tuple, list)) and not all(map(np.isscalar, mask)):
        return np.concatenate(list(map(flatten_nested, mask)))
    return np.ravel(mask)


class ActionCodec:
    """Converts indices to an agent's actions, and its masks to masks of indices. In a joint index the last part varies fastest.

    With `head_count`, an action is that many indices and a mask is [P, K]. A head beyond the agent's own has one legal action.
    """

    def __init__(
        self, space: Any, error_prefix: str, bin_count: int = GameSpec.action_bins, head_count: int | None = None
    ) -> None:
        self.space, self.error_prefix, self.bin_count = space, error_prefix, bin_count
        self.part_values = list_part_values(space, bin_count, error_prefix)
        self.sizes = list(map(len, self.part_values))
        self.start = int(space.start) if isinstance(space, spaces.Discrete) and not head_count else None
        self.action_shape = (head_count,) if head_count else ()
        self.is_joint = not (head_count and needs_heads(space, self.sizes))
        head_sizes = [math.prod(self.sizes)] if self.is_joint else self.sizes
        self.count = max(head_sizes)
        if self.is_joint and len(self.sizes) > 1 and self.count > MAX_JOINT_ACTIONS:
            raise Stop(
                f"{error_prefix} an action of {len(self.sizes)} parts, with {self.count:,} combinations, and the limit is "
                f"{MAX_JOINT_ACTIONS:,}; lower --action-bins, or use a current PPO script, which has a head for each part"
            )
        if head_count and head_count * self.count > MAX_HEAD_LOGITS:
            raise Stop(
                f"{error_prefix} {head_count:,} heads of up to {self.count:,} actions, and the limit is {MAX_HEAD_LOGITS:,} "
                "in all; lower --action-bins, or give the action fewer parts"
            )
        self.full_mask = np.ones(self.count, bool)
        if head_count:
            self.full_mask = np.arange(self.count) < np.array(head_sizes + [1] * (head_count - len(head_sizes)))[:, None]

    def decode_action(self, action: Any) -> Any:
        """Return the environment's own action. With heads, one index stands for that index in every head."""
        if self.start is not None:
            return int(action) + self.start
        indices = np.broadcast_to(action, self.action_shape or (1,))
        if self.is_joint:
            indices = np.array(np.unravel_index(indices[0], self.sizes))
        return build_action(self.space, (values[index] for values, index in zip(self.part_values, indices)))

    def is_legal(self, mask: np.ndarray, action: Any) -> bool:
        return bool(np.take_along_axis(mask, np.asarray(action)[..., None], -1).all())

    def flatten_mask(self, env_mask: Any) -> np.ndarray:
        """Return a mask like `full_mask`, all false if no action is legal.

        `env_mask` has a form that Gymnasium's `sample` takes, or is the parts' masks in one array, or covers all combinations.
        """
        mask = self.concatenate_part_masks(self.space, env_mask).astype(bool)
        if len(self.sizes) > 1 and len(mask) == sum(self.sizes):
            part_masks = np.split(mask, np.cumsum(self.sizes)[:-1])
            head_masks = [reduce(np.logical_and.outer, part_masks).ravel()] if self.is_joint else part_masks
        elif self.is_joint and len(mask) == self.count:
            head_masks = [mask]
        else:
            raise Stop(f"{self.error_prefix} an action_mask of {len(mask)} values, and its action space is {self.space}")
        if not self.action_shape:
            return head_masks[0]
        padded = self.full_mask.copy()
        for row, head_mask in zip(padded, head_masks):
            row[: len(head_mask)] = head_mask
        return padded & padded.any(1).all()

    def concatenate_part_masks(self, space: Any, mask: Any) -> np.ndarray:
        if isinstance(mask, np.ndarray) and mask.dtype != object and not isinstance(space, spaces.MultiBinary):
            return mask.ravel()
        if mask is None:
            return np.ones(sum(map(len, list_part_values(space, self.bin_count, self.error_prefix))), bool)
        if isinstance(mask, Mapping):
            if not (isinstance(space, spaces.Dict) and mask.keys() <= space.keys()):
                raise Stop(
                    f"{self.error_prefix} an action_mask with the keys {list(mask)}, and its action space is {self.space}"
                )
            return np.concatenate([self.concatenate_part_masks(child, mask.get(name)) for name, child in space.items()])
        mask = list(mask) if getattr(mask, "dtype", None) == np.dtype(object) else mask
        if isinstance(space, spaces.Tuple) and len(mask) == len(space) and not any(map(np.isscalar, mask)):
            return np.concatenate(list(map(self.concatenate_part_masks, space, mask)))
        flat = flatten_nested(mask)
        if isinstance(space, spaces.MultiBinary) and len(flat) == math.prod(space.shape):
            return np.stack([flat != 1, flat != 0], 1).ravel()  # 0 and 1 force a bit's value, and 2 leaves it free
        return flat


def needs_heads(space: Any, sizes: Sequence[int]) -> bool:
    has_box = any(isinstance(leaf, spaces.Box) for leaf in list_leaves(space))
    return len(sizes) > 1 and (has_box or math.prod(sizes) > MAX_JOINT_ACTIONS)


def make_action_codecs(spec: GameSpec, action_spaces: Mapping[str, Any]) -> list[ActionCodec]:
    """Return a codec for each of `action_spaces`, which are keyed by their error prefixes. All have one `action_shape`."""
    head_counts = []
    for error_prefix, space in action_spaces.items():
        sizes = list(map(len, list_part_values(space, spec.action_bins, error_prefix)))
        if spec.action_heads and needs_heads(space, sizes):
            head_counts.append(len(sizes))
    head_count = max(head_counts, default=None)
    return [ActionCodec(space, error_prefix, spec.action_bins, head_count) for error_prefix, space in action_spaces.items()]
