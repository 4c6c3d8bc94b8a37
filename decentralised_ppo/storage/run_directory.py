"""A run's files: their lock, and how they are saved and resumed."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import torch

from decentralised_ppo.errors import Stop, file_errors, is_out_of_memory
from decentralised_ppo.storage.atomic_write import open_atomic, write_atomic
from decentralised_ppo.storage.migrations import complete_settings, migrate_checkpoint
from decentralised_ppo.storage.run_config import FORMAT, read_config

CSV_LOGS = ("episodes.csv", "updates.csv")
START_KEYS = ("device", "precision", "versions")


def list_changed_settings(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the names of the settings that differ, except `total_timesteps`, which a resume may raise."""
    return [name for name in old | new if old.get(name) != new.get(name) and name != "total_timesteps"]


def read_checkpoint(run_directory: Path, name: str | Path = "checkpoint.pt") -> dict[str, Any]:
    """Return a run's checkpoint, or one of its snapshots, in the current format. This executes nothing from the file."""
    path = run_directory / name
    with file_errors(path), path.open("rb") as file:
        try:
            if damaged := zipfile.ZipFile(file).testzip():  # torch.load does not verify checksums
                raise ValueError(f"bad checksum in {damaged}")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            settings = checkpoint["settings"]
        except Exception as error:
            if is_out_of_memory(error):
                raise Stop(f"there is not enough memory to read {path}") from error
            advice = "put back a copy, or start again in another directory"
            raise Stop(f"{path} is damaged ({type(error).__name__}); {advice}") from error
    config = read_config(run_directory)
    if list_changed_settings(complete_settings(settings), config["settings"]):
        raise Stop(f"{path} belongs to a run with other settings than its config.json")
    return migrate_checkpoint(checkpoint, config)


def list_snapshot_files(run_directory: Path) -> dict[int, Path]:
    """Return a run's snapshots by their timesteps, in order, as paths relative to `run_directory`."""
    paths = (path for path in run_directory.glob("snapshots/*.pt") if path.stem.isdecimal())
    return dict(sorted((int(path.stem), path.relative_to(run_directory)) for path in paths))


class RunDirectory:
    """A run's files, under a lock. A checkpoint records the logs' lengths, and a resume truncates them.

    A log is append-only, except that a CSV file's header may gain columns at its end.
    """

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.path = path
        self.start_config = {"format": FORMAT, "status": "running", "error": None, "id": uuid.uuid4().hex, **config}
        self.config: dict[str, Any] = self.start_config | {"stopped_at": None, "earlier_starts": [], "inexact_resumes": []}
        self.logs: dict[str, tuple[int, int]] = {}  # each log's length and checksum
        # This is `flock`, which the kernel releases when the process dies. A soft lock would outlive a killed run.
        self.lock = filelock.FileLock(path / "lock", blocking=False, fallback_to_soft=False)

    def acquire_lock(self) -> bool:
        """Acquire the lock, unless the run has finished. Return whether any training remains."""
        if self.has_finished():  # checked first without the lock, so that a refusal writes nothing
            return False
        with file_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire()
            except filelock.Timeout:
                raise Stop(f"{self.path} is in use by another live process; stop it, or choose another --run-dir") from None
        return not self.has_finished()

    def has_finished(self) -> bool:
        """Return whether the run has finished. Raise `Stop` if the directory holds a different run."""
        with file_errors(self.path):
            present = [name for name in ("checkpoint.pt", *CSV_LOGS) if (self.path / name).exists()]
            if not (self.path / "config.json").exists():
                if present:
                    raise Stop(f"{self.path} has {present[0]} but no config.json; choose another --run-dir")
                return False
        saved_config = read_config(self.path)
        old, new = ({"script": config["script"], **config["settings"]} for config in (saved_config, self.start_config))
        added_timesteps = new["total_timesteps"] - (old.get("total_timesteps") or 0)
        if changes := list_changed_settings(old, new) + ["total_timesteps"] * (added_timesteps < 0):
            listed = "; ".join(f"--{name.replace('_', '-')} was {old.get(name)}, not {new.get(name)}" for name in changes)
            advice = "; --stop-at ends a run early" * (added_timesteps < 0)
            raise Stop(f"{self.path} holds a run with other settings ({listed.replace('--script', 'the script')}){advice}")
        finished = saved_config["status"] == "finished" and not added_timesteps
        if present and "checkpoint.pt" not in present and not finished:
            raise Stop(f"{self.path / 'checkpoint.pt'} is missing, so this run cannot resume; choose another --run-dir")
        self.merge_history(saved_config)
        return finished

    def merge_history(self, saved_config: Mapping[str, Any]) -> None:
        """Add the run's history in `saved_config` to the config of this start."""
        retained = ("id", "stopped_at", "inexact_resumes", "init_from")
        self.config |= {name: saved_config[name] for name in retained if name in saved_config}
        for name in ("script_hashes", "code", "game_hashes"):
            self.config[name] = list(dict.fromkeys(saved_config[name] + self.start_config[name]))
        previous, current = ({name: config.get(name) for name in START_KEYS} for config in (saved_config, self.start_config))
        earlier_starts = saved_config["earlier_starts"]
        self.config["earlier_starts"] = earlier_starts + [previous] * (previous not in [*earlier_starts, current])

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint, if there is one, after verifying the logs against its checksums."""
        if not (self.path / "checkpoint.pt").exists():
            return None
        checkpoint = read_checkpoint(self.path)
        self.logs = checkpoint["logs"]
        for name in self.logs.keys() & CSV_LOGS:
            self.read_checkpointed_log(name)
        return checkpoint

    def read_checkpointed_log(self, name: str) -> bytes:
        """Return the CSV log `name` as it was at the checkpoint, without the rows and columns that were added since."""
        with file_errors(self.path / name):
            header, _, rows = (self.path / name).read_bytes().partition(b"\n")
        length, checksum = self.logs[name]
        while header:
            if zlib.crc32(content := (header + b"\n" + rows)[:length]) == checksum:
                return content
            header = header.rpartition(b",")[0]
        raise Stop(f"{self.path / name} was changed or cut short before the checkpoint; put back a copy to resume")

    def replace_header(self, name: str, header: bytes) -> None:
        with file_errors(self.path / name):
            content = header + (self.path / name).read_bytes().partition(b"\n")[2]
        write_atomic(self.path / name, content)
        self.logs[name] = (len(content), zlib.crc32(content))

    def truncate_logs(self) -> None:
        """Remove what was logged after the checkpoint."""
        for path in [*self.path.glob(f"events.out.tfevents.*.{self.config['id']}"), *map(self.path.joinpath, CSV_LOGS)]:
            with file_errors(path):
                if path.name not in self.logs:
                    path.unlink(missing_ok=True)
                elif path.stat().st_size > self.logs[path.name][0]:
                    if path.name in CSV_LOGS:
                        write_atomic(path, self.read_checkpointed_log(path.name))
                    else:
                        os.truncate(path, self.logs[path.name][0])

    def save_script(self, source: bytes) -> None:
        """Save `source` as script.py, and any different earlier script under its checksum."""
        path = self.path / "script.py"
        with file_errors(path):
            earlier = path.read_bytes() if path.exists() else None
        if earlier != source:
            if earlier is not None:
                write_atomic(self.path / f"script.{zlib.crc32(earlier):08x}.py", earlier)
            write_atomic(path, source)

    def append_log(self, name: str, data: bytes) -> None:
        with file_errors(self.path / name), (self.path / name).open("ab") as file:
            file.write(data)
        length, checksum = self.logs.get(name, (0, 0))
        self.logs[name] = (length + len(data), zlib.crc32(data, checksum))

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        for path in filter(Path.exists, map(self.path.joinpath, self.logs)):  # the logged bytes must be on disk first
            with file_errors(path), path.open("ab") as file:
                os.fsync(file.fileno())
        self.write(Path("checkpoint.pt"), {"logs": self.logs, **state})

    def save_snapshot(self, timesteps: int, state: dict[str, Any]) -> None:
        with file_errors(self.path / "snapshots"):
            (self.path / "snapshots").mkdir(exist_ok=True)
        self.write(Path(f"snapshots/{timesteps}.pt"), state)

    def write(self, name: Path, state: dict[str, Any]) -> None:
        with open_atomic(self.path / name) as file:
            try:
                torch.save({"format": FORMAT, "settings": self.config["settings"], **state}, file)
            except RuntimeError as error:  # after a failed write, torch's own error hides the OSError
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def set_status(self, status: str, error: str | None = None) -> None:
        self.config |= {"status": status, "error": error}
        write_atomic(self.path / "config.json", (json.dumps(self.config, indent=2) + "\n").encode())

    def close(self) -> None:
        self.lock.release()
