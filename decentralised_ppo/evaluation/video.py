"""Render one environment, and record its episodes as videos."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from decentralised_ppo.errors import Stop
from decentralised_ppo.evaluation.match_runner import Episode, MatchRunner
from decentralised_ppo.evaluation.video_encoding import open_video_writer
from decentralised_ppo.games import make_games
from decentralised_ppo.games.adapters.sync_vector_env import RenderedEnv
from decentralised_ppo.games.matrix import MATRIX_GAMES
from decentralised_ppo.policies.saved_run import SavedRun

Renderer = tuple[Callable[[Any], np.ndarray], float]  # a function that renders environment 0, and its frames per second
MAX_FPS = 50  # browsers slow down a GIF with a higher frame rate


def _render_atari(envs: Any) -> np.ndarray:
    """Max-pool this frame with the next: projectiles flicker, and an even frame skip would never show some of them."""
    emulator, state = envs.emulators[0], envs.state()
    screen = emulator.getScreenRGB()
    emulator.act(np.zeros(len(envs.agents), np.int32))
    screen = np.maximum(screen, emulator.getScreenRGB())
    envs.restore(state)
    return screen.repeat(2, 0).repeat(3, 1)  # Atari's pixels are wider than they are tall


def _render_cooperative_pong(envs: Any) -> np.ndarray:
    envs.games[0].draw()
    return envs.games[0].observe()


def _get_builtin_renderer(envs: Any) -> Renderer | None:
    """Return None for an adapted environment, which has its own `render`."""
    if hasattr(envs, "draw"):
        return type(envs).draw, envs.frames_per_second
    return {"Atari": (_render_atari, 60), "CooperativePong": (_render_cooperative_pong, 15)}.get(type(envs).__name__)


class VideoRecorder:
    """Records the episodes of a `runner` that has one environment."""

    def __init__(self, runner: MatchRunner, renderer: Renderer) -> None:
        self.runner, (self.render, frame_rate) = runner, renderer
        self.fps = min(frame_rate / runner.spec.frame_skip, MAX_FPS)
        try:
            self.size = self.render(runner.envs).shape[1::-1]
        except Stop as stop:
            if "Display" in type(stop.__cause__).__name__:  # raised by pyglet, as in Level-Based Foraging and the Warehouse
                raise Stop(f"{runner.spec.env_id} needs a display to render; put xvfb-run before the command") from stop
            raise

    def record_episode(self, lineup: Sequence[SavedRun | None], path: Path) -> Episode:
        envs = self.runner.envs
        with open_video_writer(path, self.size, self.fps) as write_frame:
            (episode,) = self.runner.play_match(lineup, 1, lambda: write_frame(self._encode_frame(self.render(envs))))
            if (terminal_image := getattr(envs, "last_image", None)) is not None:  # it shows the last move
                write_frame(self._encode_frame(terminal_image))
        return episode

    def _encode_frame(self, image: np.ndarray) -> bytes:
        return Image.fromarray(image.astype(np.uint8)).resize(self.size).tobytes()


@contextmanager
def open_video_recorder(runner: MatchRunner) -> Iterator[VideoRecorder]:
    """Yield a recorder for the agents of `runner`, in a separate single environment."""
    if runner.spec.env_id in MATRIX_GAMES:
        raise Stop(f"{runner.spec.env_id} is a matrix game, which has no images; leave out --video")
    spec, renderer = replace(runner.spec, num_envs=1), _get_builtin_renderer(runner.envs)
    envs: Any = make_games(spec) if renderer else RenderedEnv(spec)
    with closing(envs):
        yield VideoRecorder(runner.copy_with_envs(spec, envs), renderer or (RenderedEnv.render, envs.frame_rate))
