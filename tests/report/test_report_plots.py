"""Plots of swept flags, of custom metrics, of Ω and of snapshots, checked through their CSV data."""

import io

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import BASE, COPY, RECO, load_env, write_evaluation, write_run, write_seeds

from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.analysis.labels import Labels
from decentralised_ppo.report import csv_rows
from decentralised_ppo.report.crossplay_tables import make_lineup_table
from decentralised_ppo.report.curves import make_curve_plots, make_snapshot_plots
from decentralised_ppo.report.sensitivity import make_sensitivity_plots
from decentralised_ppo.report.style import COLOURS, make_palette

RECO_NAME = "RECO ξ=0.1 κ=20"
OMEGA_COLUMNS = {"omega_a": [1, 2], "omega_b": [5, 8], "at_bound_a": [0.1, 0.2], "at_bound_b": [0.5, 0.8]}
ENTROPY_COLUMNS = {"entropy_a": [1, 0.5], "entropy_b": [1, 0.5]}


def read_plot_data(plots):
    return {plot.name: pd.read_csv(io.StringIO(plot.csv)) for plot in plots}


def test_every_swept_flag_gets_a_sensitivity_figure_and_a_column(tmp_path):
    for rate, final in ((1e-3, 5), (1e-4, 1)):
        for cell, bonus in (("gru", 0), ("lstm", 10)):
            write_seeds(tmp_path, [final + bonus, final + bonus + 2], [RECO], config=COPY, learning_rate=rate, cell=cell)
    env = load_env(tmp_path)
    by_cell, by_rate = plots = list(make_sensitivity_plots(env, COLOURS))
    table = read_plot_data(plots)["sensitivity-learning_rate"].query("quantity == 'Final team return'")
    assert table[["line", "learning_rate", "mean"]].to_numpy().tolist() == [
        [f"RECO ξ=0.1 κ=20 (my_copy.py, cell={cell})", rate, mean]
        for cell, rate, mean in (("gru", 1e-4, 2), ("gru", 1e-3, 6), ("lstm", 1e-4, 12), ("lstm", 1e-3, 16))
    ]
    assert by_rate.draw(None).axes[0].get_xscale() == "log"
    assert [text.get_text() for text in by_cell.draw(None).axes[0].get_xticklabels()] == ["gru", "lstm"]
    runs = pd.DataFrame(csv_rows.make_run_rows([env]))
    assert "gamma" not in runs
    assert runs.groupby(["cell", "learning_rate"]).final_return.mean().tolist() == [2, 6, 12, 16]


def test_columns_that_a_copy_adds_are_plotted(tmp_path):
    stock = {"policy_loss_a": [1, 2], "xi_a": [0.1, 0.1], "xi_b": [0.1, 0.1]}
    write_run(tmp_path, np.zeros(20), updates=stock)
    assert "xi-by-timestep" not in read_plot_data(make_curve_plots(load_env(tmp_path), COLOURS))
    custom = {
        "xi_a": [0.1, 0],
        "xi_b": [0.1, 0],
        "my_loss_a": [1, np.nan],
        "my_loss_b": [3, 5],
        "heat": [0, 0],
        "return_a": [7, 8],
    }
    write_run(tmp_path, np.zeros(20), seats=[RECO], updates=stock | custom, config=COPY)
    tables = read_plot_data(make_curve_plots(load_env(tmp_path), COLOURS))
    assert {name.removesuffix("-by-timestep"): list(table["mean"]) for name, table in tables.items() if len(table) == 2} == {
        "xi": [0.1, 0],
        "my_loss": [2, 5],
        "heat": [0, 0],
        "logged_return": [7, 8],
    }
    assert set(tables["return-by-timestep"]["mean"]) == {0}


def read_omega_curves(root):
    """Return the values of each line in the plots of Ω and of `at_bound`, by plot and line."""
    tables = read_plot_data(make_curve_plots(load_env(root), make_palette(["custom"])))
    return {
        (name.removesuffix("-by-timestep"), line): list(rows["mean"])
        for name, table in tables.items()
        if name.startswith(("omega", "at_bound"))
        for line, rows in table.groupby("line")
    }


@pytest.mark.parametrize(
    ("regulariser", "columns"),
    [
        pytest.param("gini_neg", OMEGA_COLUMNS, id="logged by gini_neg"),
        pytest.param("adaptive", OMEGA_COLUMNS, id="logged by adaptive"),
        pytest.param("custom", {}, id="absent"),
        pytest.param("custom", dict.fromkeys(OMEGA_COLUMNS, [1, np.nan]), id="missing after a resume"),
    ],
)
@pytest.mark.parametrize("missing_cell", ["nan", ""])
def test_a_method_without_a_shift_has_no_omega(tmp_path, regulariser, columns, missing_cell):
    run_directory = write_run(tmp_path, np.zeros(20), seats=[(regulariser, 0.1, None)], updates=ENTROPY_COLUMNS | columns)
    path = run_directory / "updates.csv"
    path.write_text(path.read_text().replace("nan", missing_cell))
    assert read_omega_curves(tmp_path) == {}
    write_run(tmp_path, np.zeros(20), seats=[RECO], updates=ENTROPY_COLUMNS | OMEGA_COLUMNS)
    assert read_omega_curves(tmp_path) == {("omega", RECO_NAME): [3, 5], ("at_bound", RECO_NAME): [0.3, 0.5]}
    rows = csv_rows.make_summary_rows(load_env(tmp_path), {}, [])
    assert [(row["final_omega"], row["final_at_bound"], row["final_entropy"]) for row in rows] == [
        (5, 0.5, 0.5),
        (None, None, 0.5),
    ]


@pytest.mark.parametrize(
    ("regulariser", "columns"),
    [
        ("gini_neg", OMEGA_COLUMNS),
        ("custom", {name: OMEGA_COLUMNS[name] for name in ("omega_b", "at_bound_b")}),
        ("custom", OMEGA_COLUMNS | {"omega_a": [np.nan] * 2, "at_bound_a": [np.nan] * 2}),
    ],
)
def test_a_mixed_team_has_omega_only_for_the_agent_with_a_shift(tmp_path, regulariser, columns):
    write_run(tmp_path, np.zeros(20), seats=[(regulariser, 0.1, None), RECO], updates=ENTROPY_COLUMNS | columns)
    curves = {metric: values for (metric, _), values in read_omega_curves(tmp_path).items()}
    assert curves == {"omega_b": [5, 8], "at_bound_b": [0.5, 0.8]}
    (row,) = csv_rows.make_run_rows([load_env(tmp_path)])
    assert row["final_omega"] == 8 and "final_omega_a" not in row


def test_a_curves_points_and_band_are_written(tmp_path):
    write_run(tmp_path, [1, 2], seed=1)
    write_run(tmp_path, [3, 6], seed=2)
    table = read_plot_data(make_curve_plots(load_env(tmp_path, alpha=1), COLOURS))["return-by-timestep"]
    expected = [[10, 2, 2 - 12.7062, 2 + 12.7062], [20, 4, 4 - 25.4124, 4 + 25.4124]]
    assert table[["timestep", "mean", "ci_low", "ci_high"]].to_numpy() == pytest.approx(np.array(expected), abs=1e-4)


def test_snapshots_are_drawn_against_timesteps(tmp_path):
    def make_evaluation(name, actions, results, **extra):
        common = {"snapshot": True, "planned_timesteps": 300} | extra
        players = [(BASE, seed, common | {"timesteps": step}) for seed, step in results]
        matches = {(index, index): (value, 0) for index, value in enumerate(results.values())}
        return read_crossplay(write_evaluation(tmp_path / name, players, matches, actions=actions))

    files = [
        make_evaluation("one.json", "sampled", {(1, 100): 1, (1, 200): 2, (1, 300): 9}),
        make_evaluation("two.json", "sampled", {(2, 100): 3, (2, 200): 6}, status="stopped"),
        make_evaluation("three.json", "sampled", {(3, 100): 50}, status="running"),
        make_evaluation("four.json", "greedy", {(1, 100): 7, (1, 300): 8}),
    ]
    tables = read_plot_data(make_snapshot_plots(files, COLOURS, Labels())["game"])
    assert {name: table[["line", "timestep", "mean"]].to_numpy().tolist() for name, table in tables.items()} == {
        "sampled-evaluation-return-by-timestep": [["Base, n=2", 100, 2], ["Base, n=2", 200, 4]],
        "greedy-evaluation-return-by-timestep": [["Base, n=1", 100, 7], ["Base, n=1", 300, 8]],
    }


def test_the_axes_hold_the_whole_band(tmp_path):
    for seed, jump in enumerate((0, 50)):  # the band is narrow except at the end
        write_run(tmp_path, np.r_[np.full(380, seed), np.full(20, jump)], seed)
    plot = next(make_curve_plots(load_env(tmp_path, alpha=1), COLOURS))
    table, (bottom, top) = pd.read_csv(io.StringIO(plot.csv)), plot.draw(None).axes[0].get_ylim()
    assert bottom < table.ci_low.min() == pytest.approx(25 - 25 * 12.7062, 1e-5) and top > table.ci_high.max()


def test_a_cross_play_table_has_no_zero_or_repeated_column(tmp_path):
    def get_header(returns, **keys):
        matches = dict.fromkeys([(0, 0), (0, 1)], returns)
        path = write_evaluation(tmp_path / "e.json", [(BASE, 1), (BASE, 2)], matches, match_keys=dict.fromkeys(matches, keys))
        return make_lineup_table(read_crossplay(path)).header[3:-1]

    assert get_header((2, 2)) == get_header((0, 0)) == ["Team return"]
    assert get_header((2, -2)) == ["Distance"]
    assert get_header((2, 1), team_score={"mean": 9}) == ["Team return", "Team score", "Distance"]
