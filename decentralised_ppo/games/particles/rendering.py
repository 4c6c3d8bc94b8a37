"""Render a particle world."""

from string import ascii_uppercase

import numpy as np
from PIL import Image, ImageDraw

from decentralised_ppo.games.particles.world import NO_MESSAGE, World

IMAGE_SIZE = 960  # pixels, which are halved at the end to smooth the edges
MIN_VIEW_RADIUS = 1.5  # the distance from the centre to an edge of the image, in world units
FONT_SIZE = 44


def render_world(world: World) -> np.ndarray:
    """Render environment 0, with a disc for each entity and a letter for each message. The view includes every entity."""
    entity_positions = np.array(world.entity_positions[..., 0].tolist())  # [A + L, xy]
    scale = IMAGE_SIZE / 2 / max(MIN_VIEW_RADIUS, abs(entity_positions).max() + 0.2)
    centres = (IMAGE_SIZE / 2 + entity_positions * [scale, -scale]).tolist()
    radii, colours = (world.radii * scale).tolist(), world.get_colours()
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
    canvas = ImageDraw.Draw(image)
    for entity in np.argsort(-world.radii, kind="stable"):  # the largest first, so that it hides no other
        outline = "black" if entity < len(world.agents) else None
        canvas.circle(centres[entity], radii[entity], colours[entity], outline, width=3)
    for (x, y), radius, message in zip(centres, radii, world.messages[:, 0]):
        if message != NO_MESSAGE:
            canvas.text((x, y - radius - 8), ascii_uppercase[message], "black", anchor="ms", font_size=FONT_SIZE)
    return np.asarray(image.reduce(2))
