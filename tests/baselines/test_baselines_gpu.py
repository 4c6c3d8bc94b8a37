"""The baselines on CUDA, against themselves on the CPU. Their random numbers are drawn on the CPU, so the two can agree."""

import json
from pathlib import Path

import pytest
import torch
from baseline_support import ALGORITHMS, open_team, train_baseline

from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.storage.run_directory import read_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("env_id", ["lee_simple_reference", "toy_envs:Ragged", "simple_spread"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_cuda_plays_and_learns_as_the_cpu_does(algorithm, env_id):
    results = []
    for device in ("--no-cuda", "--cuda"):
        with open_team(algorithm, f"--env-id {env_id} --num-steps 30 --learning-rate 1e-6", device) as team:
            assert all(weight.is_cuda == (device == "--cuda") for weight in team.networks.state_dict().values())
            results.append(team.run_update(0))
    (outcomes, metrics), (cuda_outcomes, cuda_metrics) = results
    assert outcomes.done.any() and torch.equal(cuda_outcomes.done.cpu(), outcomes.done)
    assert torch.allclose(cuda_outcomes.scores.cpu(), outcomes.scores, atol=1e-3)
    for expected, actual in zip(metrics, cuda_metrics, strict=True):
        assert actual == pytest.approx(expected, rel=0.05, abs=0.01)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_cuda_run_in_bfloat16_resumes_on_either_device_and_plays_on_the_cpu(algorithm, tmp_path):
    flags = "--precision bfloat16 --standardise-obs True"
    assert train_baseline(algorithm, tmp_path / "run", f"{flags} --stop-at 120", updates=4, device="--cuda") == 0
    for device in ("--cuda", "--no-cuda"):
        with open_team(algorithm, f"{flags} --run-dir {tmp_path / 'run'}", device) as team:
            assert team.restore(checkpoint := read_checkpoint(tmp_path / "run")) is None  # nothing was lost
            saved = {name: weight.cpu().clone() for name, weight in team.networks.state_dict().items()}
            torch.testing.assert_close(saved, dict(checkpoint["networks"]), rtol=0, atol=0)
            team.run_update(3)
            assert any(
                not torch.equal(weight.cpu(), saved[f"policy.{name}"]) for name, weight in team.policy.named_parameters()
            )
    assert evaluate([str(tmp_path / "run"), "--episodes", "2", "--out", str(out := Path(tmp_path, "e.json"))]) == 0
    assert json.loads(out.read_text())["matches"][0]["length"]["mean"] == 25
