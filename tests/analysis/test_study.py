"""From run directories to numbers: grouping, metrics, the verdict, the round robin and cross-play."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic_runs import (
    BASE,
    RECO,
    SHANNON,
    load_env,
    load_envs,
    make_method_settings,
    write_evaluation,
    write_match,
    write_run,
    write_seeds,
)

from decentralised_ppo.analysis.comparisons import compare_settings, compute_estimates
from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.analysis.metrics import compute_mean_curve
from decentralised_ppo.analysis.round_robin import find_round_robins
from decentralised_ppo.errors import Stop
from decentralised_ppo.report import crossplay_tables, tables, verdict
from decentralised_ppo.report.csv_rows import make_summary_rows
from decentralised_ppo.storage.method_labels import format_method_label


def get_summary_rows(env):
    estimates = {setting: compute_estimates(env, setting) for setting in env.finished_settings}
    return {row["setting"]: row for row in make_summary_rows(env, estimates, compare_settings(env))}


def select_columns(row, *names):
    return [row[name] for name in names]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (make_method_settings(BASE), "Base"),
        (make_method_settings(("reco_neg", -0.001, 20.0)), "RECO(neg) ξ=−0.001 κ=20"),
        (make_method_settings(BASE, SHANNON), "Base / Shannon ξ=−0.2"),
        (make_method_settings(("mine", 1, None)) | {"base_zeta": 0.0, "shift_logprobs": False}, "mine ξ=1 [BZ+SR]"),
        (
            make_method_settings(RECO) | {"base_zeta": 0.5, "carry_omega": False, "entropy_loss": False},
            "RECO ξ=0.1 κ=20 [ζ₀=0.5+CLR+EB]",
        ),
        ({"algorithm": "QMIX"}, "QMIX"),
    ],
)
def test_labels(settings, expected):
    assert format_method_label(settings) == expected


def test_every_seed_weighs_the_same_whatever_its_length(tmp_path):
    write_run(tmp_path, np.repeat([[-30, -10], [-5, -3]], [90, 10], axis=0), seed=1)  # final: the last 10%
    write_run(tmp_path, np.repeat([[-20, -20], [-1, -3]], [19000, 1000], axis=0), seed=2)  # final: the last 1,000
    row = get_summary_rows(load_env(tmp_path))["Base"]
    assert select_columns(row, "seeds", "final_return", "final_score", "final_return_a", "final_score_b") == [
        2,
        -6,
        -12,
        -3,
        -6,
    ]
    assert select_columns(row, "final_return_ci_low", "final_return_ci_high") == pytest.approx(
        [-6 - 2 * 12.7062, -6 + 2 * 12.7062], 1e-5
    )
    assert row["mean_return"] == pytest.approx((-36.8 - 38.2) / 2)
    assert select_columns(row, "final_distance", "late_distance", "final_length") == [0, (-2 + 1) / 2, 10]


def test_curves_are_the_smoothed_mean_over_seeds(tmp_path):
    returns = np.random.default_rng(0).normal(-10, 3, (2, 250))
    write_run(tmp_path, returns[0], seed=1)
    write_run(tmp_path, returns[1, :200], seed=2)
    seeds = load_env(tmp_path, alpha=0.02).settings[0].seeds
    expected = pd.Series(returns[:, :200].mean(axis=0)).ewm(alpha=0.02).mean().to_numpy()
    for axis, scale in (("episode", 1), ("timestep", 10)):
        x, mean, _ = compute_mean_curve([seed.curves["return", axis] for seed in seeds])
        assert list(x) == list(range(scale, 201 * scale, scale))
        assert mean == pytest.approx(expected)


def test_diagnostics_cover_the_final_episodes_and_any_number_of_agents(tmp_path):
    updates = {f"entropy_{agent}": np.repeat([1.5, last], [18, 2]) for agent, last in zip("xyz", (0.1, 0.2, 0.6))}
    write_run(tmp_path, np.tile([1, 2, 4], (100, 1)), seats=[RECO] * 3, agents="xyz", updates=updates)
    row = get_summary_rows(load_env(tmp_path))["RECO ξ=0.1 κ=20"]
    assert select_columns(row, "final_return", "final_entropy", "final_entropy_z") == pytest.approx([7, 0.3, 0.6])
    assert select_columns(row, "final_return_ci_low", "final_omega") == [None, None]


def test_gain_and_time_to_90_are_against_base(tmp_path):
    write_run(tmp_path, np.full(100, -20))
    for seed, (start, count) in enumerate([(-50, 200), (-30, 400)]):
        write_run(tmp_path, np.repeat([start, -10], [100, count - 100]), seed, [RECO])
    write_run(tmp_path, np.full(100, -21), seats=[SHANNON])
    rows = get_summary_rows(load_env(tmp_path))
    # The mean curve is −10 − 30 × 0.9^k at episode 100 + k, and first passes −20 at k = 11.
    names = "final_improvement", "mean_improvement", "time_to_90", "probability_of_improvement"
    assert select_columns(rows["RECO ξ=0.1 κ=20"], *names) == pytest.approx([50, -12.5, 100 * 111 / 200, 1])
    assert select_columns(rows["Shannon ξ=−0.2"], *names) == [-5, -5, "never", 0]


def test_settings_are_never_pooled_and_each_has_its_own_base(tmp_path):
    write_seeds(tmp_path, [10])
    write_seeds(tmp_path, [20], gamma=0.9)
    for gamma in (0.99, 0.9, 0.5):
        write_seeds(tmp_path, [30], [RECO], gamma=gamma)
    write_seeds(tmp_path, [15], (), algorithm="QMIX", buffer=5, config={"script": "qmix"})
    write_seeds(tmp_path, [99], env_kwargs={"N": 3})
    (other, env), _ = load_envs(tmp_path)
    assert other.name == "game (N=3)"
    assert {name: row.get("final_improvement") for name, row in get_summary_rows(env).items()} == {
        "Base (gamma=0.9)": None,
        "Base (gamma=0.99)": None,
        "RECO ξ=0.1 κ=20 (gamma=0.5)": None,
        "RECO ξ=0.1 κ=20 (gamma=0.9)": 50,
        "RECO ξ=0.1 κ=20 (gamma=0.99)": 200,
        "QMIX": 50,
    }


def test_scripts_are_not_pooled(tmp_path):
    write_run(tmp_path, [1], seed=1)
    write_run(tmp_path, [1], seats=[RECO], config={"script": "pixel"})
    (env,), warnings = load_envs(tmp_path)
    assert [(setting.name, setting.base) for setting in env.settings] == [
        ("Base (script=ppo_decentralised_ram)", None),
        ("RECO ξ=0.1 κ=20 (script=pixel)", None),
    ]
    assert warnings == []


def test_failed_and_unfinished_runs_are_shown_and_not_averaged(tmp_path):
    write_seeds(tmp_path, [1, 3], [RECO])
    write_run(tmp_path, [100, np.nan], 7, [RECO], config={"status": "failed", "error": "NaN loss"})
    write_run(tmp_path, [100], 8, [("reco", 0.5, 2)], config={"status": "interrupted"})
    write_seeds(tmp_path, [0], [("reco", 0.01, 2)])
    env = load_env(tmp_path)
    rows = get_summary_rows(env)
    assert select_columns(rows["RECO ξ=0.1 κ=20"], "seeds", "failed", "final_return") == [2, 1, 2]
    assert select_columns(rows["RECO ξ=0.5 κ=2"], "seeds", "unfinished", "final_return") == [0, 1, None]
    assert tables.make_failure_table(env).cells == [["RECO", "3", "1", "1", "3", "1", "1"]]
    assert [row[1:5] for row in tables.make_excluded_runs_table(env).cells] == [
        ["7", "failed", "20", "NaN loss"],
        ["8", "interrupted", "10", "–"],
    ]
    assert verdict.make_verdict(env, [])["Runs"] == ["3 finished, in 3 settings; not counted: 1 failed, 1 unfinished"]


def test_the_verdict_corrects_for_the_number_of_tests(tmp_path):
    base = np.array([-21.0, -20, -19, -20])
    write_seeds(tmp_path, base)
    for xi, shift in ((1, 10), (2, -10), (3, 1.5), (4, 0)):
        write_seeds(tmp_path, base + shift, [("reco", xi, None)])
    write_seeds(tmp_path, [50], [SHANNON])
    env = load_env(tmp_path)
    comparisons = compare_settings(env)
    assert [verdict.get_finding(comparison) for comparison in comparisons] == [
        verdict.UNTESTED,
        verdict.BETTER,
        verdict.WORSE,
    ] + [verdict.NOT_SIGNIFICANT] * 2
    p = stats.ttest_ind(base + 1.5, base, equal_var=False).pvalue
    assert p < 0.05 and (comparisons[3].p, comparisons[3].p_holm) == pytest.approx((p, 2 * p))
    assert verdict.make_verdict(env, comparisons)[verdict.BETTER][0].startswith("RECO ξ=1: difference 10.00 [8.59, 11.41]")


def test_ablation_table(tmp_path):
    write_seeds(tmp_path, [5], [SHANNON])
    for final_returns, flags in (([-1, -3], {"shift_logprobs": False}), ([4, 8], {}), ([7], {"base_zeta": 0})):
        write_seeds(tmp_path, final_returns, [RECO], updates={"entropy_a": [0.5]}, **flags)
    table = tables.make_ablation_table(load_env(tmp_path), "final_return")
    assert table.header == ["Ablation", "RECO ξ=0.1 κ=20"]
    assert table.cells == [
        ["All", "6.00 ± 2.83 (n 2, H 0.50)"],
        ["BZ", "7.00 (n 1, H 0.50)"],
        ["SR", "−2.00 ± 1.41 (n 2, H 0.50)"],
    ]


def test_the_round_robin_separates_agent_order_from_method(tmp_path):
    strength, order_effect, noise = {BASE: 0, SHANNON: -1, RECO: 3}, -5, np.array([-0.1, 0, 0.1])
    for first in strength:
        for second in set(strength) - {first}:
            write_match(tmp_path, first, second, strength[first] - strength[second] + order_effect + noise)
    write_match(tmp_path, ("ade", -0.2, None), BASE, 40 + noise)  # one agent order only, so its lead is confounded
    env = load_env(tmp_path)
    (round_robin,) = find_round_robins(env)
    reco = "RECO ξ=0.1 κ=20"
    means = round_robin.aggregate_distances("mean")
    assert means.loc[reco, "Shannon ξ=−0.2"] == pytest.approx(4 + order_effect) and np.isnan(means.loc[reco, reco])
    assert round_robin.estimate_order_effect() == pytest.approx(
        (order_effect, *stats.ttest_1samp(order_effect + noise, 0).confidence_interval())
    )
    assert tables.make_standings_table(round_robin).cells[-1][:6] == [
        reco,
        "2",
        "3",
        "−1.50 ± 0.10",
        "8.50 ± 0.10",
        "3.50 ± 0",
    ]
    assert compare_settings(env)[-1].difference.mean == pytest.approx(3)
    assert [verdict.get_finding(comparison) for comparison in compare_settings(env)] == [
        verdict.WORSE,
        verdict.UNTESTED,
        verdict.BETTER,
    ]


def test_a_lead_in_self_play_is_not_called_better(tmp_path):
    for seats, lead in (([BASE], 0), ([RECO], 9)):
        for seed in range(3):
            write_run(tmp_path, [[lead + seed / 10, -1]], seed, seats)
    assert verdict.get_finding(compare_settings(load_env(tmp_path))[0]) == verdict.BETTER
    assert verdict.get_finding(compare_settings(load_env(tmp_path, competitive=["game"]))[0]) == verdict.SHIFTED


def test_self_play_is_separate_from_cross_play(tmp_path):
    players = [(RECO, 1), (RECO, 2), (RECO, 1), None]  # the third is a copy of the first
    matches = {(0, 0): (5, 5), (0, 2): (5, 5), (1, 1): (6, 6), (0, 1): (1, 2), (1, 0): (4, 1), (3, 3): (-1, -1), (0, 3): (0, 1)}
    crossplay = read_crossplay(write_evaluation(tmp_path / "evaluation.json", players, matches))
    reco = "RECO ξ=0.1 κ=20"
    assert [row[:4] for row in crossplay_tables.make_lineup_table(crossplay).cells] == [
        [f"{reco} / {reco}", "self-play", "2", "11.00 [−1.71, 23.71]"],
        [f"{reco} / {reco}", "strangers", "2", "4.00"],
        [f"{reco} / random", "strangers", "1", "1.00"],
        ["random / random", "strangers", "1", "−2.00"],
    ]


@pytest.mark.parametrize(
    ("change", "cause"), [({"players": []}, "seats"), ({"matches": []}, "no matches"), ({"kind": 1}, "kind")]
)
def test_invalid_evaluation_error_names_file_and_cause(tmp_path, change, cause):
    path = write_evaluation(tmp_path / "evaluation.json", [None], {(0, 0): (1, 1)})
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Stop, match=rf"evaluation\.json: .*{cause}"):
        read_crossplay(path)
