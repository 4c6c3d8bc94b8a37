"""The environment's own metrics, shaped rewards, --metric, --labels and --reference best_base, through the command."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import BASE, RECO, SHANNON, write_evaluation, write_match, write_run, write_seeds

import plot_results
from decentralised_ppo.report.style import Plot

RECO_NAME = "RECO ξ=0.1 κ=20"
POOL = {"partners": "pool2-abc", "train_agents": ["a", "b"]}


@pytest.fixture
def make_report(tmp_path, monkeypatch, capsys):
    """Return a function that reports on `tmp_path` without drawing, and returns summary.csv and the printed text."""
    monkeypatch.setattr(Plot, "render_for_screen", lambda plot: (b"", b""))

    def run_command(*flags, status=0):
        assert plot_results.main([str(tmp_path), "--out", str(tmp_path / "out"), *flags]) == status
        summary = None if status else pd.read_csv(tmp_path / "out/summary.csv", index_col="setting")
        return summary, "".join(capsys.readouterr())

    return run_command


def write_info_study(root):
    """Base has the higher return, RECO wins more often, and Shannon logs no `info`."""
    for seed in range(3):
        for method, team_return, won in ((BASE, 9, 0.25), (RECO, 1, 0.75)):
            columns = {"info_won": won + seed / 100, "info_late": np.r_[np.full(38, np.nan), seed, np.nan]}
            write_run(root, np.full(40, team_return + seed), seed, [method], columns=columns)
    write_seeds(root, [0, 1], [SHANNON])


def test_info_columns_reach_curves_tables_and_csv(tmp_path, make_report):
    write_info_study(tmp_path)
    summary, _ = make_report()
    assert summary.final_info_won.dropna().to_dict() == pytest.approx({"Base": 0.26, RECO_NAME: 0.76})
    assert pd.read_csv(tmp_path / "out/runs.csv").final_info_late.dropna().tolist() == [0, 1, 2] * 2
    assert "| Base | 1.00 \\[−1.48, 3.48\\] | 0.260 " in (tmp_path / "out/tables/game-info.md").read_text()
    curve = pd.read_csv(tmp_path / "out/curves/game-info_late-by-timestep.csv").query("line == 'Base'")
    assert curve[["timestep", "mean"]].to_numpy().tolist() == [[390, 1], [400, 1]]


def test_an_info_column_can_be_the_metric(tmp_path, make_report):
    write_info_study(tmp_path)
    write_match(tmp_path, BASE, BASE, [1, 2], env_id="duel")
    summary, text = make_report("--metric", "info_won")
    row = summary.loc[RECO_NAME]
    assert (row.metric, row.verdict) == ("info_won", "Higher info_won than with base")
    assert (row.difference, row.iqm_return, row.final_improvement, row.time_to_90) == pytest.approx((0.5, 0.76, 5000 / 26, 25))
    assert "Shannon ξ=−0.2: a seed on one side has no final info_won" in text
    assert "duel is judged by its return" in text and "Base: distance 1.50" in text
    assert "the inputs have return, score, length, info_late, info_won" in make_report("--metric", "won", status=1)[1]


def test_info_metrics_of_evaluations_reach_curves_tables_and_csv(tmp_path, make_report):
    def write_file(name, players, pairs):
        keys = {pair: {"info": {"won": {"mean": sum(pair) / 10}}} for pair in pairs}
        write_evaluation(tmp_path / f"evaluation-{name}.json", players, dict.fromkeys(pairs, (1, 1)), match_keys=keys)

    write_seeds(tmp_path / "runs", [0])
    write_file("cross", [(BASE, seed) for seed in range(3)], list(product(range(3), repeat=2)))
    write_file("snapshots", [(RECO, 0, {"snapshot": True, "timesteps": step}) for step in (10, 20)], [(0, 0), (1, 1)])
    make_report("--metric", "info_won")
    out = tmp_path / "out"
    assert pd.read_csv(out / "evaluations.csv").info_won.tolist() == pytest.approx([0.2, 0.2, 0, 0.2])
    assert pd.read_csv(out / "curves/game-sampled-evaluation-info_won-by-timestep.csv")["mean"].tolist() == [0, 0.2]
    assert (
        "| Agents | Partners | Matches | info\\_won | Team return | Played |" in (out / "tables/game-cross-play.md").read_text()
    )
    rows = pd.read_csv(out / "partners.csv", index_col="quantity")
    assert (rows.metric["strangers"], rows["mean"]["strangers"]) == ("info_won", pytest.approx(0.2))


def test_a_shaped_return_is_not_what_is_judged(tmp_path, make_report):
    for seed, (method, team_return, score) in product(range(3), [(BASE, 90, 1), (RECO, 10, 8)]):
        scores = {"score_a": score + seed / 10, "score_b": 0}
        write_run(tmp_path, np.full(20, team_return + seed), seed, [method], columns=scores, shaping_timesteps=100)
    row = make_report()[0].loc[RECO_NAME]
    assert (row.metric, row.verdict, row.difference) == ("score", "Better than base", pytest.approx(7))
    assert make_report("--metric", "return")[0].verdict[RECO_NAME] == "Worse than base"


def test_a_shaped_competitive_environment_is_judged_by_the_distance_of_scores(tmp_path, make_report):
    write_run(tmp_path, [[5, 9]], columns={"score_a": 1, "score_b": -1}, shaping_timesteps=100)
    assert "Base: distance 2.00" in make_report()[1]


def test_runs_with_a_pool_are_compared_with_self_play(tmp_path, make_report):
    write_seeds(tmp_path, [1, 2, 3], partners=None, train_agents=None)
    write_seeds(tmp_path, [11, 12, 13], **POOL)
    for flags in ([], ["--reference", "base"]):
        row = make_report(*flags)[0].loc["Base with pool2-abc"]
        assert (row.compared_with, row.difference) == ("Base", 10)
    assert list(make_report("--labels", "base with partners=FCP")[0].index) == ["Base", "FCP"]


def test_a_best_response_is_described_by_what_it_wins(tmp_path, make_report):
    write_match(tmp_path, BASE, BASE, [1, 2])
    write_match(tmp_path, BASE, BASE, [8, 9], columns={"info_learner_score": 0.25}, **POOL)
    summary, text = make_report()
    assert summary.verdict["Base with pool2-abc"] == "Not tested" and "the learner's final score 0.25;" in text


def test_best_base_is_the_base_with_the_highest_score(tmp_path, make_report):
    write_seeds(tmp_path, [-10, -9, -8], gamma=0.5)
    write_seeds(tmp_path, [-6, -5, -4], gamma=0.9)
    write_seeds(tmp_path, [-8, -7, -6], [RECO], gamma=0.5)
    summary, _ = make_report("--reference", "best_base")
    assert summary.difference.dropna().to_dict() == {"Base (gamma=0.5)": -4, f"{RECO_NAME} (gamma=0.5)": -2}


def write_labelled_study(root):
    for env_id, method, offset in [("game", BASE, 0), ("game", RECO, 9), ("two", BASE, 0), ("two", RECO, 1)]:
        write_seeds(root / "runs", np.arange(3) + offset, [method], env_id=env_id)
    write_match(root / "runs", BASE, RECO, [1, 2], env_id="duel")
    write_match(root / "runs", RECO, BASE, [7, 8], env_id="duel")
    players = [(method, seed) for method in (BASE, RECO) for seed in range(3)]
    write_evaluation(root / "evaluation.json", players, {pair: (sum(pair), 1) for pair in product(range(6), repeat=2)})
    write_evaluation(root / "evaluation-2.json", [(RECO, 0, {"snapshot": True, "timesteps": 10})], {(0, 0): (1, 1)})


@pytest.mark.slow
@pytest.mark.parametrize("old_name", ["reco", RECO_NAME])
def test_labels_replace_names_in_every_table_and_curve(tmp_path, make_report, old_name):
    write_labelled_study(tmp_path)
    summary, text = make_report("--labels", f"{old_name}=Ours, k=1", "base=IPPO")
    assert list(summary.index) == ["IPPO / Ours, k=1", "Ours, k=1 / IPPO", *["IPPO", "Ours, k=1"] * 2]
    assert "Better than IPPO:\n    Ours, k=1 against IPPO" in text and "Higher score with strangers than with IPPO" in text
    for path in [*tmp_path.glob("out/curves/*"), *tmp_path.glob("out/tables/*.md"), *tmp_path.glob("out/[aep]*.csv")]:
        if "failures" not in path.name:  # which lists methods, not settings
            assert "RECO" not in path.read_text() and "Base" not in path.read_text(), path


def test_a_label_for_a_method_keeps_its_settings_distinct(tmp_path, make_report):
    for xi in (1, 2):
        write_seeds(tmp_path, [0], [("reco", xi, None)])
    assert list(make_report("--labels", "reco=Ours")[0].index) == ["Ours ξ=1", "Ours ξ=2"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["base"], "--labels takes OLD=NEW"),
        (["base="], "--labels takes OLD=NEW"),
        (["qmix=Q"], f"--labels 'qmix=Q' names none of: Base; {RECO_NAME}"),
        (["base=A", "reco=A"], "--labels gives two settings the name 'A'"),
    ],
)
def test_an_invalid_label_is_an_error(tmp_path, make_report, labels, message):
    for method in (BASE, RECO):
        write_seeds(tmp_path, [0], [method])
    assert make_report("--labels", *labels, status=1)[1].startswith(f"error: {message}")
    assert not (tmp_path / "out").exists()
