"""Image preprocessing for the pixel script."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

MIN_SIDE, MAX_SIDE = 36, 84  # the encoder's receptive field is 36 pixels
ENCODER_STRIDE = 8
MIN_PICTURE_SIDE = 16  # anything smaller is more likely a grid of features than a picture
MAX_VALUE_RANGE = 2**16  # wider bounds, such as the largest float, carry no information about the values


def to_greyscale_84(image: np.ndarray) -> np.ndarray:
    """Convert [height, width(, channels)] to grey [84, 84]. Averaging keeps small objects that sampling would skip."""
    return np.asarray(Image.fromarray(image.squeeze()).convert("L").resize((84, 84), Image.Resampling.BOX))


def is_screen(space: Any) -> bool:
    """Whether `space` holds uint8 values from 0 to 255, in grey, RGB or RGBA with the channels last."""
    shape = space.shape or ()
    if len(shape) < 2 or min(shape[:2]) < MIN_PICTURE_SIDE or shape[2:] not in ((), (1,), (3,), (4,)):
        return False
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255


def to_planes(image: np.ndarray) -> np.ndarray:
    """Reshape an `image` of two to four axes to [planes, height, width]. A fourth axis is a leading stack of frames."""
    if image.ndim > 2:
        first, middle, last = image.shape[-3:]
        channels_first = first != middle and (middle == last or first < last)
        image = image if channels_first else np.moveaxis(image, -1, -3)
    return image.reshape(-1, *image.shape[-2:])


def get_image_size(space: Any) -> tuple[int, ...]:
    """Return the height and width of `space`, or () if it cannot be read as an image."""
    if not isinstance(space, (spaces.Box, spaces.MultiBinary)) or not 2 <= len(space.shape) <= 4:
        return ()
    size = to_planes(np.empty(space.shape, bool)).shape[1:]
    return size if min(size) > 1 else ()


def is_picture(space: Any) -> bool:
    return min(get_image_size(space), default=0) >= MIN_PICTURE_SIDE


def compute_resized_side(side: int) -> int:
    """Clamp `side` to MAX_SIDE, or multiply it by the smallest integer that reaches MIN_SIDE."""
    return min(side * math.ceil(MIN_SIDE / side), MAX_SIDE)


def compute_padded_side(side: int) -> int:
    """Pad `side` to a whole stride. The encoder ignores a remainder, which may be a whole row of a small grid."""
    return side + (MIN_SIDE - side) % ENCODER_STRIDE


class ImageResizer:
    """Converts the images of one space to [planes, height, width], and keeps every channel."""

    def __init__(self, space: Any, size: tuple[int, ...]) -> None:
        self.size = tuple(map(compute_resized_side, size))
        self.shape = (len(to_planes(np.empty(space.shape, bool))), *map(compute_padded_side, self.size))
        low, high = (float(space.low.min()), float(space.high.max())) if isinstance(space, spaces.Box) else (0.0, 1.0)
        is_uint8 = np.issubdtype(space.dtype, np.integer) and (low, high) == (0, 255)
        self.dtype = np.dtype(np.uint8 if is_uint8 else np.float32)
        self.low, self.range = (low, high - low) if 0 < high - low <= MAX_VALUE_RANGE else (0.0, 1.0)

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        """uint8 values are kept. Others are scaled so that the space's bounds become 0 and 1."""
        planes = to_planes(image)
        if self.dtype != np.uint8:
            planes = (planes - self.low) / self.range
        height, width = self.size
        if planes.shape[1] <= height and planes.shape[2] <= width and not (height % planes.shape[1] or width % planes.shape[2]):
            resized: Any = planes.repeat(width // planes.shape[2], 2).repeat(height // planes.shape[1], 1)
        else:
            resized = [Image.fromarray(plane).resize((width, height), Image.Resampling.BOX) for plane in planes]
        frame = np.zeros(self.shape, self.dtype)
        frame[:, :height, :width] = resized
        return frame
