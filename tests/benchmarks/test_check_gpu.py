"""scripts/check_gpu.sh: its exit status and its table, how it times a sweep, and the peer's sweep."""

import json
import sys

import numpy as np
import pytest
import torch
from training_support import make_argv, ram, read_error_line

from benchmarks import gpu_check, launches, sweep_speed
from benchmarks.timing import RunFailedError, Timing

pytest_plugins = ["peer_fixtures"]

# A launcher that starts three runs one after another. Run n logs 1,000 n timesteps in each second of its own clock.
LAUNCHER = """
import pathlib, sys, time
study = pathlib.Path(sys.argv[sys.argv.index("--out") + 1])
for tick in range(1, 10_000):
    for n in range(1, min(tick // 4, 3) + 1):
        (run := study / "method" / f"seed{n}").mkdir(parents=True, exist_ok=True)
        (run / "train.log").touch()
        with (run / "updates.csv").open("a") as file:
            file.write("step,seconds\\n" * (not file.tell()) + f"{1000 * n * tick},{tick}\\n")
    time.sleep(0.05)
"""


def test_with_no_device_it_fails_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 1 and "no CUDA GPU" in read_error_line(capsys)


@pytest.mark.slow
def test_a_sweep_is_timed_once_all_its_runs_are_training(monkeypatch):
    monkeypatch.setattr(sweep_speed, "STABLE_SECONDS", 0.5)
    assert sweep_speed.measure_sweep_speed([sys.executable, "-c", LAUNCHER], [], 0.3, 60) == (6000, 3)
    with pytest.raises(RunFailedError, match="status 1: no such flag"):
        sweep_speed.measure_sweep_speed([sys.executable, "-c", "raise SystemExit('no such flag')"], [], 0.3, 60)


@pytest.mark.parametrize(
    ("fault", "expected_error", "expected_cells"),
    [
        (None, None, None),
        ("tests", "tests: 1 failed", None),
        ("fusing", "The GRU is not fused", "| 900 | not measured |"),
        ("peer", "it ran on the CPU", "| not measured | not measured |"),
    ],
)
def test_the_exit_status_and_the_table_show_what_was_not_measured(fault, expected_error, expected_cells, monkeypatch, capsys):
    def start_module(argv, stack):
        if argv[0] == "pytest":
            return lambda deadline: (1, "1 failed in 2s") if fault == "tests" else (0, "5 passed in 2s")
        refusals = {"The GRU": "it is wrong"} if fault == "fusing" and "--fused" in argv else {}
        return lambda deadline: (0, json.dumps({"launches": 300 if "--fused" in argv else 900, "not_fused": refusals}))

    def measure_speed(command, *_):
        is_peer = "--vmap-agents" in command
        speed = 7000 if "--seeds" in command else 1000 if is_peer else 2500 if "--fused" in command else 500
        return Timing(speed, 12, 0, 1, "cpu" if is_peer and fault == "peer" else "Card", "bfloat16")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
    monkeypatch.setattr(gpu_check, "start_module", start_module)
    monkeypatch.setattr(gpu_check, "measure_speed", measure_speed)
    monkeypatch.setattr(gpu_check, "measure_sweep_speed", lambda *_: sweep_speed.SweepSpeed(9000, 16))
    assert gpu_check.main([]) == bool(fault)
    out, err = capsys.readouterr()
    rows = ["| 500 | 2,500 | 1,000 |", "| 0.50× | 2.50× |", "| 9,000 (16 at once) | 7,000 |", "| 900 | 300 |"]
    assert expected_cells in out if expected_cells else all(row in out for row in rows)
    assert expected_error in err.splitlines()[-1] if fault else "error" not in err


@pytest.mark.slow
def test_the_count_covers_one_whole_update():
    flags = "--num-steps 8 --num-minibatches 1 --update-epochs"
    one, two, three = (launches.count_launches(ram, make_argv(flags, epochs))["launches"] for epochs in (1, 2, 3))
    assert 0 < two - one < one and three - two == pytest.approx(two - one, rel=0.05)


@pytest.mark.slow
def test_the_seeds_of_the_peers_sweep_differ_and_learn_independently(peer, tmp_path):
    sizes = {"num_envs": 2, "num_steps": 4, "bptt_steps": 4, "num_minibatches": 1, "actor_size": 4, "critic_size": 4}
    args = peer.Args(tmp_path, **sizes, precision="float32", vmap_agents=True, learning_rate=0.01, seeds=2)

    def get_weights(runner):
        return np.array(runner.agents.networks.critic.hidden_weight)

    runner, update = peer.build_trainer(args)
    second_twice = peer.jax.tree.map(lambda x: x[np.array([1, 1])], runner)
    before, after, duplicated = get_weights(runner), get_weights(update(runner)[0]), get_weights(update(second_twice)[0])
    assert np.abs(before[0] - before[1]).max() > 0.1 and (np.abs(after - before).max((1, 2, 3)) > 0.005).all()
    np.testing.assert_allclose(after[1], duplicated[1], atol=1e-6)
