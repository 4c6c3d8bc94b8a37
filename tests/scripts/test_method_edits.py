"""The worked edits of docs/extending.md that change the method: each must learn, resume and evaluate."""

import pandas as pd
import pytest
import torch
from script_editing import make_edited_copy
from training_support import is_same_run, ram, train, train_until

from decentralised_ppo.evaluation.cli import main as evaluate
from scripts.apply_edit import read_documented_edit

pytestmark = pytest.mark.slow

FLAGS = "--env-id signalling_envs:PartnerSeesBonus --threads 1 --regulariser base --frame-stack 1 --gamma 0 --norm-values"
FLAGS += " --learning-rate 0.02 --clip-coef 0.3"
UPDATE_COUNT = 10


def train_edit(heading, flags, directory):
    """Return the metrics of a run of the edited copy, after checking that it resumes exactly and evaluates."""
    replacements, documented_flags = read_documented_edit(heading)
    script, flags = make_edited_copy(replacements, directory / "copy.py"), f"{flags} {documented_flags}"
    assert train(directory / "run", flags, UPDATE_COUNT, script) == 0
    train_until(UPDATE_COUNT - 2, directory / "resumed", flags, UPDATE_COUNT, script)
    assert train(directory / "resumed", flags, UPDATE_COUNT, script) == 0
    assert is_same_run(directory / "run", directory / "resumed")
    assert evaluate([str(directory / "run"), "--episodes", "1", "--out", str(directory / "evaluation.json")]) == 0
    return pd.read_csv(directory / "run/updates.csv")


def test_shared_parameters_stay_equal_and_learn(tmp_path):
    metrics = train_edit("Share parameters", FLAGS, tmp_path)
    first, second = torch.load(tmp_path / "run/checkpoint.pt")["agents"]
    torch.testing.assert_close(first["actor"], second["actor"], rtol=0, atol=0)
    assert metrics[["entropy_a", "entropy_b"]].iloc[-1].max() < 0.35
    # The best return is 4 × (1 + 1.5), and a uniform policy's is 8.
    assert pd.read_csv(tmp_path / "run/episodes.csv")[["score_a", "score_b"]].tail(100).mean(axis=None) > 9


def test_a_central_critic_explains_the_reward_that_only_the_partner_observes(tmp_path):
    central = train_edit("Use a central critic", FLAGS, tmp_path)
    assert train(tmp_path / "stock", FLAGS, UPDATE_COUNT, ram) == 0
    stock = pd.read_csv(tmp_path / "stock/updates.csv")
    assert central.explained_variance_a.iloc[-1] > 0.8 and stock.explained_variance_a.iloc[-1] < 0.1


def test_curiosity_shuns_entropy_as_its_model_improves(tmp_path):
    metrics = train_edit("Add curiosity", "--env-id simple_spread --frame-stack 1", tmp_path)
    errors = metrics.model_error_agent_0
    assert errors[0] == pytest.approx(1, abs=0.1) and errors.iloc[-1] < 0.7
    assert metrics.xi_agent_0[1:].tolist() == pytest.approx((0.02 * (1 - errors[:-1]).clip(lower=0)).tolist(), abs=1e-6)
    script = make_edited_copy(read_documented_edit("Add curiosity")[0], tmp_path / "other.py")
    assert train(tmp_path / "zero", "--frame-stack 1 --regulariser curious --curiosity-coef 0", 1, script) == 0
    assert pd.read_csv(tmp_path / "zero/updates.csv").value_loss_agent_0[0] != metrics.value_loss_agent_0[0]
