"""Stream frames to a GIF or MP4 file. Only imageio-ffmpeg's executable is used, because its writer ignores failures."""

import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import imageio_ffmpeg

from decentralised_ppo.errors import Stop, file_errors
from decentralised_ppo.evaluation.output import write_new_file

ENCODER_OPTIONS = {
    # Common video players need yuv420p, which needs an even width and height.
    ".mp4": "-vcodec libx264 -crf 25 -pix_fmt yuv420p -vf scale=ceil(iw/2)*2:ceil(ih/2)*2",
    # One palette per frame: for a global palette, ffmpeg would buffer the whole video.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none",
}


def _start_ffmpeg(path: Path, log_path: Path, size: tuple[int, ...], fps: float) -> subprocess.Popen[bytes]:
    options = f"-v error -f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {fps} -i - {ENCODER_OPTIONS[path.suffix]}"
    with log_path.open("wb") as log_file:
        try:
            command = [imageio_ffmpeg.get_ffmpeg_exe(), *options.split(), str(path)]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=log_file)
        except (RuntimeError, OSError) as error:
            raise Stop(f"--video needs ffmpeg, which did not start: {error}") from error


@contextmanager
def open_video_writer(path: Path, size: tuple[int, ...], fps: float) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that writes one RGB frame. `path` is created only after ffmpeg has finished without errors."""
    with file_errors(path), TemporaryDirectory() as directory:  # ffmpeg would interpret characters such as : and % in `path`
        temporary_path, log_path = Path(directory, f"video{path.suffix.lower()}"), Path(directory, "errors")
        wrote_all_frames = False
        with suppress(BrokenPipeError), _start_ffmpeg(temporary_path, log_path, size, fps) as ffmpeg:
            assert ffmpeg.stdin
            yield ffmpeg.stdin.write
            ffmpeg.stdin.flush()
            wrote_all_frames = True
        status, errors = ffmpeg.wait(), log_path.read_text("utf-8", "replace").strip().splitlines()
        if status or errors or not (wrote_all_frames and temporary_path.exists() and temporary_path.stat().st_size):
            reason = signal.strsignal(-status) if status < 0 else f"exit status {status}" if status else "it ended early"
            raise Stop(f"ffmpeg failed, so {path} was not written: {errors[0] if errors else reason}")
        with temporary_path.open("rb") as source:
            write_new_file(path, source)
