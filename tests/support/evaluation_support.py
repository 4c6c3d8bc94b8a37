"""Fixtures and helpers for the tests of evaluation and of load_policy."""

import itertools
import json
import shutil
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from training_support import ram, train

from decentralised_ppo.evaluation.cli import main
from decentralised_ppo.games import game_seeds
from decentralised_ppo.policies.agents import SEED_STREAM

TRAINED_RUNS = {}


def edit_actors(run_directory, edit):
    checkpoint = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    for agent_index, agent in enumerate(checkpoint["agents"]):
        edit(agent_index, agent["actor"])
        del agent["probe"]  # which these weights would fail; a stock run plays without one, as those of version 0.2 do
    torch.save(checkpoint, run_directory / "checkpoint.pt")


def set_logits(run_directory, *logits):
    edit_actors(
        run_directory,
        lambda agent_index, actor: (actor["head.weight"].zero_(), actor["head.bias"].copy_(torch.tensor(logits[agent_index]))),
    )


@pytest.fixture(name="run")
def run_fixture(tmp_path_factory, tmp_path, monkeypatch, capsys):
    """Return a function that makes a run under tmp_path/runs. Each set of flags is trained once."""
    monkeypatch.chdir(tmp_path)
    run_indices = itertools.count()

    def make_run(flags="", script=ram, updates=1):
        if (key := (flags, script, updates)) not in TRAINED_RUNS:
            run_directory = tmp_path_factory.mktemp("trained")
            assert train(run_directory, flags, updates, script) == 0
            TRAINED_RUNS[key] = run_directory
            capsys.readouterr()
        return shutil.copytree(TRAINED_RUNS[key], tmp_path / "runs" / str(next(run_indices)))

    return make_run


def mark_exhaustive(cases, keep):
    """Return `cases` as parameters of a test, of which CI runs only those in `keep`."""
    return [pytest.param(case, marks=[] if case in keep else [pytest.mark.exhaustive]) for case in cases]


def evaluate(flags):
    """Run the command, and return the content of the one JSON file that it writes."""
    before = set(Path().glob("evaluations/*"))
    assert main(flags.split()) == 0
    (path,) = set(Path().glob("evaluations/*")) - before
    return json.loads(path.read_text())


def get_means(estimates):
    return [estimate["mean"] for estimate in estimates.values()]


def make_env_seeds(count, seed=1):
    return game_seeds(seed, count, SEED_STREAM)


def read_video_frames(path):
    reader = imageio_ffmpeg.read_frames(str(Path(path).resolve()))
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]).astype(int)


def edit_config(run_directory, **changes):
    config = json.loads((run_directory / "config.json").read_text())
    (run_directory / "config.json").write_text(json.dumps(config | changes))


def write_edited_copy(path, *edits, of=ram):
    """Write a copy of the script `of`, with each (old, new) text replaced once."""
    source = Path(of.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(path).write_text(source)
    return Path(path)


def train_baseline(run_directory, family, flags):
    tiny = "--no-cuda --precision float32 --num-envs 4 --num-steps 25 --total-timesteps 100"
    assert family.main([*f"{tiny} {flags}".split(), "--run-dir", str(run_directory)]) == 0
    return Path(run_directory)
