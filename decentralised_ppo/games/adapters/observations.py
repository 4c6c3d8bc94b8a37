"""Convert observations to frames: arrays of a fixed shape, which the scripts stack and pass to their networks."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.images import MIN_SIDE, ImageResizer, get_image_size, is_picture, to_greyscale_84

MASKED_OBSERVATION_KEYS = {"observation", "action_mask"}
NUMERIC_SPACES = (spaces.Box, spaces.MultiBinary)
CATEGORICAL_SPACES = (spaces.Discrete, spaces.MultiDiscrete)


def remove_mask(value: Any) -> Any:
    """Unwrap `value`, an observation or its space, from PettingZoo's dict of an observation and an action mask."""
    return value["observation"] if hasattr(value, "keys") and value.keys() == MASKED_OBSERVATION_KEYS else value


class ObservationLeaf(NamedTuple):
    """One array or scalar of a nested observation."""

    path: tuple[Any, ...]  # the keys that lead to it
    space: Any
    error_prefix: str  # names the environment and the agent

    def make_error(self, problem: str) -> Stop:
        subscripts = "".join(f"[{key!r}]" for key in self.path)
        return Stop(f"{self.error_prefix} an observation{subscripts} {problem}")

    def get_value(self, observation: Any) -> Any:
        try:
            return reduce(getitem, self.path, observation)
        except LookupError, TypeError:
            raise self.make_error("that is missing, though its space has one") from None

    def make_shape_error(self, values: np.ndarray) -> Stop:
        return self.make_error(f"of shape {values.shape}, and its space has shape {self.space.shape}")

    def get_vector(self, observation: Any) -> np.ndarray:
        """Return the leaf as a flat float32 array, with no cast to its declared dtype. Categories become one-hot."""
        value, space = self.get_value(observation), self.space
        if isinstance(space, NUMERIC_SPACES):
            return self.check_size(np.array(value, np.float32)).ravel()
        if isinstance(space, CATEGORICAL_SPACES):
            actual = self.check_size(np.asarray(value)).reshape(space.shape)
            value = actual.astype(space.dtype)[()]
            if (value != actual).any() or not space.contains(value):
                raise self.make_error(f"of {actual}, which is not in its space, {space}")
        return np.array(spaces.flatten(space, value), np.float32)

    def check_size(self, values: np.ndarray) -> np.ndarray:
        if values.size != math.prod(self.space.shape):
            raise self.make_shape_error(values)
        return values

    def get_image(self, observation: Any, dtype: np.dtype) -> np.ndarray:
        """Return the leaf in its space's shape, as `dtype`."""
        values = np.asarray(self.get_value(observation))
        if values.squeeze().shape != tuple(side for side in self.space.shape if side != 1):
            raise self.make_shape_error(values)
        if dtype == np.uint8 and values.dtype != np.uint8 and (np.clip(values.round(), 0, 255) != values).any():
            actual = f"with {values.dtype} values from {values.min():g} to {values.max():g}"
            raise self.make_error(f"{actual}, and its space holds only whole numbers from 0 to 255; correct one or the other")
        return values.astype(dtype, copy=False).reshape(self.space.shape)


def iterate_leaves(space: Any, error_prefix: str, path: tuple[Any, ...] = ()) -> Iterator[ObservationLeaf]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if key != "action_mask" or len(space) == 1:
                yield from iterate_leaves(inner, error_prefix, (*path, key))
    elif isinstance(space, spaces.Space) and space.is_np_flattenable:
        yield ObservationLeaf(path, space, error_prefix)
    else:
        raise Stop(f"{error_prefix} the observation space {space}, which is not a Gymnasium space of a fixed size")


class ObservationPreprocessor:
    """Converts one agent's observations to frames. A frame is a new array, since environments reuse their buffers."""

    blank: np.ndarray  # a frame of zeros
    image_shape: tuple[int, ...] = ()  # (planes, height, width), if a frame holds an image

    def preprocess(self, observation: Any) -> np.ndarray:
        raise NotImplementedError


class VectorPreprocessor(ObservationPreprocessor):
    """All leaves, flattened and concatenated."""

    def __init__(self, leaves: list[ObservationLeaf]) -> None:
        self.leaves = leaves
        self.blank = np.zeros(sum(spaces.flatdim(leaf.space) for leaf in leaves), np.float32)

    def preprocess(self, observation: Any) -> np.ndarray:
        return np.concatenate([leaf.get_vector(observation) for leaf in self.leaves])


class ArrayPreprocessor(VectorPreprocessor):
    """A faster `VectorPreprocessor` for the usual observation, which is a single array."""

    def __init__(self, root: ObservationLeaf) -> None:
        super().__init__([root])
        self.size = self.blank.size

    def preprocess(self, observation: Any) -> np.ndarray:
        frame = np.array(observation, np.float32)
        if frame.size != self.size:
            raise self.leaves[0].make_shape_error(frame)
        return frame.ravel()


class ImagePreprocessor(ObservationPreprocessor):
    """The largest image, with any other pictures as further planes. The remaining leaves follow it, in one flat frame."""

    def __init__(self, leaves: list[ObservationLeaf]) -> None:
        candidates = [leaf for leaf in leaves if get_image_size(leaf.space)]
        largest = max(candidates, key=lambda leaf: math.prod(get_image_size(leaf.space)))
        images = [leaf for leaf in leaves if leaf is largest or is_picture(leaf.space)]
        self.images = [(leaf, ImageResizer(leaf.space, get_image_size(largest.space))) for leaf in images]
        self.vectors = VectorPreprocessor([leaf for leaf in leaves if leaf not in images])
        shapes = [resizer.shape for _, resizer in self.images]
        self.image_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        is_uint8 = all(resizer.dtype == np.uint8 for _, resizer in self.images)
        if self.vectors.leaves:
            self.blank = np.zeros(math.prod(self.image_shape) + self.vectors.blank.size, np.float32)
        else:
            self.blank = np.zeros(self.image_shape, np.uint8 if is_uint8 else np.float32)

    def preprocess(self, observation: Any) -> np.ndarray:
        arrays = [resizer.resize_image(leaf.get_image(observation, resizer.dtype)) for leaf, resizer in self.images]
        if self.blank.dtype != np.uint8:
            arrays = [array / np.float32(255) if array.dtype == np.uint8 else array for array in arrays]
        if self.vectors.leaves:
            arrays.append(self.vectors.preprocess(observation))
        return np.concatenate(arrays, axis=None).reshape(self.blank.shape)


class BlankImagePreprocessor(VectorPreprocessor):
    """For an agent with no image where others have one. The pixel script needs an image, so it gets a small black one."""

    image_shape = (1, MIN_SIDE, MIN_SIDE)

    def __init__(self, leaves: list[ObservationLeaf]) -> None:
        super().__init__(leaves)
        self.image = np.zeros(math.prod(self.image_shape), np.float32)
        self.blank = np.concatenate([self.image, self.blank])

    def preprocess(self, observation: Any) -> np.ndarray:
        return np.concatenate([self.image, super().preprocess(observation)])


class CastingPreprocessor(ObservationPreprocessor):
    """--adapter-rules 1 for vectors: Gymnasium's flattening, which casts each value to its space's dtype."""

    def __init__(self, root: ObservationLeaf) -> None:
        self.root = root
        self.blank = np.zeros(spaces.flatdim(root.space), np.float32)

    def preprocess(self, observation: Any) -> np.ndarray:
        frame = np.array(spaces.flatten(self.root.space, observation), np.float32)
        if frame.shape != self.blank.shape:
            raise self.root.make_shape_error(frame)
        return frame


class GreyscalePreprocessor(ObservationPreprocessor):
    """--adapter-rules 1 for images: one grey plane."""

    blank = np.zeros((84, 84), np.uint8)
    image_shape = (1, 84, 84)

    def preprocess(self, observation: Any) -> np.ndarray:
        return to_greyscale_84(np.asarray(observation, np.uint8)).copy()
