"""Policies with a head for each part of an action, and feed-forward networks."""

import pandas as pd
import pytest
import torch
from training_support import is_same_run, ram, train, train_until

CONTINUOUS = "--env-id continuous_envs:MatchPoint --action-bins 3 --threads 1"


@pytest.mark.parametrize("measure", [ram.compute_entropy, ram.compute_ade, ram.compute_reco, ram.compute_gini])
def test_a_measure_of_heads_equals_that_of_their_joint_distribution(measure):
    logits = torch.randn(7, 3, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64, requires_grad=True)
    log_p = logits.log_softmax(-1)
    joint_log_p = (log_p[:, 0, :, None, None] + log_p[:, 1, None, :, None] + log_p[:, 2, None, None, :]).flatten(1)
    actual = measure(log_p, log_p[:, 0, 1] + log_p[:, 1, 0] + log_p[:, 2, 3])
    expected = measure(joint_log_p, joint_log_p[:, 1 * 16 + 0 * 4 + 3])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), logits, retain_graph=True) for value in (actual, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--no-recurrent"])
def test_continuous_agents_learn_and_resume_exactly(flags, tmp_path):
    flags = f"{CONTINUOUS} {flags} --regulariser reco_neg gini_neg --learning-rate 0.03 --gamma 0 --clip-coef 0.3"
    assert train(tmp_path / "whole", flags, updates=12) == 0
    train_until(3, tmp_path / "resumed", flags, updates=12)
    assert train(tmp_path / "resumed", flags, updates=12) == 0
    assert is_same_run(tmp_path / "whole", tmp_path / "resumed")
    updates, episodes = (pd.read_csv(tmp_path / "whole" / name) for name in ("updates.csv", "episodes.csv"))
    assert episodes[["score_a", "score_b"]].tail(32).mean().min() > 3  # a uniform policy scores 0
    # The third head of agent `a` is padding, which has no entropy.
    assert updates.entropy_a[0] == pytest.approx(2 * 1.0986, rel=0.05)
    assert updates.entropy_b[0] == pytest.approx(3 * 1.0986, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["simple_speaker_listener", "tictactoe"])
def test_feed_forward_networks_train_alike_with_and_without_graphs(env_id, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("decentralised_ppo.training.hardware.MIN_RECORDED_TIMESTEPS", 0)
    for graphs in ("--cpu-graphs", "--no-cpu-graphs"):
        assert train(tmp_path / graphs, f"--env-id {env_id} --no-recurrent --anneal-ent-coef --threads 1 {graphs}", 4) == 0
    assert is_same_run(tmp_path / "--cpu-graphs", tmp_path / "--no-cpu-graphs") and "as written" not in caplog.text
