"""What the tests of sweeps share."""

from math import inf
from pathlib import Path

from script_editing import make_edited_copy

from decentralised_ppo.policies.script_loading import load_script

BASE_METHOD = ("base", 0, inf)


def list_agent_methods(run):
    return tuple(zip(run.regulariser, run.xi, run.kappa))


def collect_methods(runs):
    return {method for run in runs for method in list_agent_methods(run)}


def train_in_process(runs, *_):
    """Replace the pool, so that no run starts a process."""
    for run in runs:
        start = run.command.index("--env-id")
        assert run.is_finished() or load_script(Path(run.command[start - 1]), interface=()).main(run.command[start:]) == 0
    return 0


def write_copy(path, *edits):
    Path(path).parent.mkdir(exist_ok=True)
    make_edited_copy(edits, Path(path))


def edit_file(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), "utf-8")


def with_regulariser(xi):
    return "REGULARISERS = {\n", f'REGULARISERS = {{\n    "mine": Regulariser(compute_entropy, xi={xi}, shift=False),\n'


WITH_FLAG = "    vf_coef: ", "    widths: tuple[int, ...] = (1,)\n    vf_coef: "
