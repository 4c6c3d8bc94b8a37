"""Convert EnvPool's observations to frames, for all environments at once. Shapes: N environments, A agents."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from decentralised_ppo.games.adapters.envpool_task import EnvPoolTask, Rows
from decentralised_ppo.games.adapters.images import (
    ENCODER_STRIDE,
    MAX_SIDE,
    MIN_SIDE,
    ImageResizer,
    compute_padded_side,
    get_image_size,
    is_picture,
    to_planes,
)
from decentralised_ppo.games.adapters.observations import (
    NUMERIC_SPACES,
    ImagePreprocessor,
    ObservationLeaf,
    ObservationPreprocessor,
    iterate_leaves,
)
from decentralised_ppo.games.registry import check_observation_type

MAX_UNRESIZED_SIDE = MAX_SIDE + ENCODER_STRIDE  # resizing Melting Pot's 88 pixels would be slow, and would blur its sprites


def holds_screens(space: Any) -> bool:
    return is_picture(space) and space.dtype == np.uint8 and space.high.max() == 255


def can_keep_size(space: Any) -> bool:
    sides_fit = all(MIN_SIDE <= side <= MAX_UNRESIZED_SIDE for side in get_image_size(space))
    return sides_fit and len(space.shape) > 2 and holds_screens(space)


class BatchPreprocessor:
    """Gives frames in the layout of `VectorPreprocessor`, or for the pixel script in that of `ImagePreprocessor`."""

    def __init__(self, task: EnvPoolTask) -> None:
        spec = task.spec
        leaves = iterate_leaves(task.observation_space, f"--env-id {spec.env_id} gave an agent")
        self.leaves = [leaf for leaf in leaves if spaces.flatdim(leaf.space)]
        keys = {tuple(key.removeprefix("obs:").replace(":", ".").split(".")): key for key in task.shapes if key[:3] == "obs"}
        self.keys = {leaf.path: keys[leaf.path or next(iter(keys))] for leaf in self.leaves}
        is_image = get_image_size if spec.pixels else holds_screens
        check_observation_type(spec.env_id, spec.pixels, images=any(is_image(leaf.space) for leaf in self.leaves))
        self.images: list[tuple[ObservationLeaf, ImageResizer]] = []
        vector_leaves, self.dtype, self.image_shape = self.leaves, np.dtype(np.float32), tuple[int, ...]()
        if spec.pixels:
            layout = ImagePreprocessor(self.leaves)
            self.images, vector_leaves, self.dtype = layout.images, layout.vectors.leaves, layout.blank.dtype
            space, self.image_shape = self.images[0][0].space, layout.image_shape
            self.keeps_size = len(self.images) == 1 and can_keep_size(space)
            if self.keeps_size:
                self.image_shape = (layout.image_shape[0], *map(compute_padded_side, get_image_size(space)))
        self.vectors: list[tuple[str, slice, np.ndarray | None]] = []  # a key, its columns, and its categories if it has any
        end = math.prod(self.image_shape) if spec.pixels else 0
        for leaf in vector_leaves:
            start, end = end, end + spaces.flatdim(leaf.space)
            categories = leaf.space.start + np.arange(leaf.space.n) if isinstance(leaf.space, spaces.Discrete) else None
            self.vectors.append((self.keys[leaf.path], slice(start, end), categories))
        self.frame_shape = (end,) if vector_leaves else self.image_shape
        self.first_key = self.keys[self.leaves[0].path]
        self.is_one_array = not spec.pixels and isinstance(task.observation_space, NUMERIC_SPACES)  # the usual case

    def preprocess_rows(self, rows: Rows, agent_count: int) -> np.ndarray:
        """Return frames [A, N, ...], before any padding of an agent's observation is removed."""
        first = rows[self.first_key]
        env_count = len(first)
        if self.is_one_array:
            return first.reshape(env_count, agent_count, -1).swapaxes(0, 1).astype(np.float32, order="C")
        frames, end = np.empty((agent_count, env_count, math.prod(self.frame_shape)), self.dtype), 0
        for leaf, resizer in self.images:
            images = self.resize_images(rows[self.keys[leaf.path]].swapaxes(0, 1), resizer)
            pixels = images.reshape(*images.shape[:2], -1)
            start, end = end, end + pixels.shape[2]
            if pixels.dtype == np.uint8 and self.dtype != np.uint8:
                np.divide(pixels, np.float32(255), out=frames[..., start:end])
            else:
                frames[..., start:end] = pixels
        for key, columns, categories in self.vectors:
            values = rows[key].reshape(*rows[key].shape[:2], -1).swapaxes(0, 1)
            frames[..., columns] = values if categories is None else values == categories
        return frames.reshape(agent_count, env_count, *self.frame_shape)

    def resize_images(self, images: np.ndarray, resizer: ImageResizer) -> np.ndarray:
        """Convert `images` [A, N, ...] to padded planes [A, N, planes, height, width]."""
        if not self.keeps_size:
            return np.array([[resizer.resize_image(image.astype(resizer.dtype)) for image in each] for each in images])
        padded = np.zeros((*images.shape[:2], *self.image_shape), np.uint8)
        height, width = to_planes(images[0, 0]).shape[1:]
        padded[..., :height, :width] = to_planes(images).reshape(*images.shape[:2], -1, height, width)
        return padded


class RowPreprocessor(ObservationPreprocessor):
    """Converts one player's row of EnvPool's observations. `size` is its length without padding, if it has any."""

    def __init__(self, batch: BatchPreprocessor, size: int | None) -> None:
        self.batch, self.size, self.image_shape = batch, size, batch.image_shape
        self.blank = np.zeros(batch.frame_shape, batch.dtype)[:size]

    def preprocess(self, observation: Any) -> np.ndarray:
        rows = {
            self.batch.keys[leaf.path]: leaf.check_size(np.asarray(leaf.get_value(observation))).reshape(
                1, 1, *leaf.space.shape
            )
            for leaf in self.batch.leaves
        }
        return self.batch.preprocess_rows(rows, 1)[0, 0, : self.size]
