"""The command, the figures and the files that it writes."""

import errno
import io
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import BASE, RECO, SHANNON, load_env, write_evaluation, write_match, write_run, write_seeds

import plot_results
from decentralised_ppo.analysis.comparisons import compute_estimates
from decentralised_ppo.analysis.crossplay import read_crossplay
from decentralised_ppo.analysis.round_robin import find_round_robins
from decentralised_ppo.analysis.study import StudyLoader
from decentralised_ppo.errors import Stop
from decentralised_ppo.report import curves, dot_plots, heatmaps, markup, sensitivity, style, verdict
from decentralised_ppo.report.output import write_report

SPECIAL_CHARACTERS_NAME = "=<b>$x^$_&|"


@pytest.mark.slow
def test_the_command_writes_a_whole_report_without_torch(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    write_seeds(runs, [-20, -22], updates={"entropy_a": [1, 0.5]}, env_id="../my game")
    write_seeds(runs, [-10, -11], [(SPECIAL_CHARACTERS_NAME, 0.1, None)], env_id="../my game")
    write_run(runs, [-30], seed=5, config={"status": "running"}, env_id="../my game")
    write_evaluation(runs / "evaluation.json", [(BASE, 1)], {(0, 0): (1, 2)})
    code = "import sys, plot_results; plot_results.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, runs, "--out", out]
    result = subprocess.run(command, cwd=Path(plot_results.__file__).parent, capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Better than base" in result.stdout
    assert f"game: self-play from {runs / 'evaluation.json'} is in the report" in result.stdout

    table = pd.read_csv(out / "summary.csv")
    assert table[["setting", "seeds", "final_return", "final_score"]].to_numpy().tolist() == [
        ["Base", 2, -21, -42],
        [f"'{SPECIAL_CHARACTERS_NAME} ξ=0.1", 2, -10.5, -21],
    ]
    assert list(pd.read_csv(out / "runs.csv").status) == ["finished", "finished", "running", "finished", "finished"]
    images = list(out.glob("figures/*.png"))
    names = (
        "results against-base time-to-90 return-by-episode return-by-timestep score-by-timestep entropy-by-timestep unfinished"
    )
    assert {path.stem for path in images} == {"game-self-play", *(f"my-game-{name}" for name in names.split())}
    assert all(path.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for path in images)
    assert "−21.00" in (out / "tables/my-game-results.md").read_text("utf-8")
    assert "$-$21.00" in (out / "tables/my-game-results.tex").read_text("utf-8")
    page = (out / "report.html").read_text("utf-8")
    assert page.count('src="data:image/png') == page.count("src=") == len(images)
    assert "<b>" not in page and page.index("=&lt;b&gt;$x^$_&amp;|") < page.index("<table>")


def test_a_sweep_with_nothing_finished_can_be_plotted(tmp_path):
    (write_run(tmp_path / "runs", [0], config={"status": "running"}) / "episodes.csv").unlink()
    plot_results.main([str(tmp_path / "runs"), "--out", str(tmp_path)])
    assert pd.read_csv(tmp_path / "summary.csv")[["seeds", "unfinished"]].to_numpy().tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty"], "no runs in empty: looked .* config.json with episodes.csv"),
        (["absent"], "absent: No such file"),
        (["runs/run000/episodes.csv"], "give a run directory"),
        (["runs", "--alpha", "0"], "--alpha must be"),
        (["runs", "--reference", "reco"], "--reference 'reco' is none of: Base"),
        (["runs", "--out", "runs/run000/config.json"], "is a file"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run("runs", [0])
    Path("empty").mkdir()
    before = set(tmp_path.rglob("*"))
    assert plot_results.main(arguments) == 1
    assert re.fullmatch(rf"error: .*{message}.*\n", capsys.readouterr().err)
    assert set(tmp_path.rglob("*")) == before


def test_a_new_report_replaces_the_old_one_and_nothing_else(tmp_path):
    def read_contents():
        return {path.name: path.read_text() for path in tmp_path.rglob("[!.]*.*")}

    write_report(tmp_path, {"report.html": b"old", "figures/stale.png": b"old", "tables/edited.tex": b"old"})
    for name in ("figures/mine.png", "tables/edited.tex"):
        (tmp_path / name).write_text("mine")
        before = read_contents()
        with pytest.raises(Stop, match=name):
            write_report(tmp_path, {"report.html": b"new", name: b"new"})
        assert read_contents() == before
    write_report(tmp_path, {"report.html": b"new"})
    assert read_contents() == {"report.html": "new", "mine.png": "mine", "edited.tex": "mine"}


def test_a_full_disk_keeps_the_old_report_and_does_not_block_the_next(tmp_path, monkeypatch):
    def read_contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def write_to_full_disk(path, content):
        write(path, content[:4])
        if len(content) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    write, new = Path.write_bytes, {"summary.csv": b"new", "figures/large.png": b"too large", "report.html": b"new"}
    write_report(tmp_path, {"summary.csv": b"old", "report.html": b"old"})
    before = read_contents()
    with monkeypatch.context() as patch, pytest.raises(Stop, match="No space left"):
        patch.setattr(Path, "write_bytes", write_to_full_disk)
        write_report(tmp_path, new)
    assert read_contents() == before
    write_report(tmp_path, new)
    assert {name: (tmp_path / name).read_bytes() for name in new} == new


def test_small_values_keep_their_digits(tmp_path):
    write_seeds(tmp_path, [0.1231, 0.1232, 0.1233])
    assert verdict.make_verdict(load_env(tmp_path), [])["Base"] == ["Base: final return 0.12320 [0.12295, 0.12345]; 3 seeds"]
    assert markup.format_mean_std(np.array([5.0001, 5.0003])) == "5.00020 ± 0.00014"
    assert [markup.format_p_value(p) for p in (0.0496, 0.0504, 0.123)] == ["0.0496", "0.0504", "0.12"]
    assert [markup.format_percentage(part, 1000) for part in (0, 2, 500, 996, 1000)] == ["0%", "0.2%", "50%", "99.6%", "100%"]


def test_names_are_escaped():
    table = markup.Table("name", "one\ntwo", [{"Setting": "[a]\\b_%|<\nξ=−1", "Empty": markup.MISSING}])
    assert table.to_latex().splitlines()[0::5] == ["% one two", r"{[}a{]}\textbackslash{}b\_\%$|$$<$ $\xi$=$-$1 \\"]
    assert table.to_markdown().splitlines()[2:] == ["| Setting |", "| --- |", r"| \[a\]\\b\_%\|\< ξ=−1 |"]
    cells = pd.read_csv(io.StringIO(markup.format_csv([{"a": "-1+1", "b": -1.5, "c": 'x,"y"'}])))
    assert cells.to_numpy().tolist() == [["'-1+1", -1.5, 'x,"y"']]


@pytest.mark.slow
def test_41_settings_get_a_panel_per_method_and_a_marker_each(tmp_path):
    write_seeds(tmp_path, [0])
    for name in ("shannon", "ade", "ade_neg", "reco", "reco_neg"):
        for index in range(8):
            write_seeds(tmp_path, [index], [(name, 10.0 ** -(index // 2), (2, 20)[index % 2])])
    env = load_env(tmp_path)
    figure = curves.make_curve_chart(env, style.COLOURS, "return", "episode", "Team return").draw()
    assert [ax.get_title() for ax in figure.axes] == ["Shannon", "ADE", "ADE(neg)", "RECO", "RECO(neg)"]
    for ax in figure.axes:
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("Episode", "Team return")
        assert len({line.get_marker() for line in ax.lines}) == len(ax.get_legend().texts) == 9

    ax = sensitivity.make_xi_chart(env, style.COLOURS).draw().axes[3]
    assert ax.lines[1].get_xydata().tolist() == [[0.001, 7], [0.01, 5], [0.1, 3], [1, 1]]
    assert (ax.get_title(), [text.get_text() for text in ax.get_legend().texts]) == ("RECO", ["κ=2", "κ=20", "Base"])


def get_cell_texts(ax):
    return [text.get_text() for text in ax.texts]


def test_round_robin_figures(tmp_path):
    write_match(tmp_path, BASE, SHANNON, [-2, -4])
    write_match(tmp_path, SHANNON, BASE, [-7, -7])
    env = load_env(tmp_path)
    plot = heatmaps.make_round_robin_plot(env, *find_round_robins(env))
    assert {ax.get_title(): get_cell_texts(ax) for ax in plot.draw(None).axes[:4]} == {
        "As played": ["−3.00", "−7.00"],
        "Standard deviation": ["1.41", "0"],
        "The method's effect": ["2.00", "−2.00"],
        "The order's effect": ["−5.00", "−5.00"],
    }
    estimates = {setting: compute_estimates(env, setting) for setting in env.finished_settings}
    standings, _ = dot_plots.make_dot_plots(env, estimates, style.COLOURS)
    dots = [[line.get_xdata()[0] for line in ax.lines if line.get_marker() == "o"] for ax in standings.draw(None).axes]
    assert dots == [[-3, -7], [7, 3], [2, -2]]
    assert [plot.name for plot in curves.make_curve_plots(env, style.COLOURS)] == [
        "distance-by-timestep",
        "distance-by-episode",
    ]


def test_crossplay_heatmap(tmp_path):
    matches = {(0, 0): (5, 5), (0, 1): (1, 2), (0, 2): (0, 1), (2, 0): (0, -1)}
    path = write_evaluation(tmp_path / "evaluation.json", [(BASE, 1), (BASE, 2), (RECO, 1)], matches)
    ax = next(heatmaps.make_crossplay_plots(read_crossplay(path))).draw(None).axes[0]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["Self-play (one run)", "Base", "RECO ξ=0.1 κ=20"]
    assert get_cell_texts(ax) == ["10.00", "3.00", "1.00", "−1.00"]
    (plot,) = heatmaps.make_crossplay_plots(read_crossplay(path, ["game"]))
    assert get_cell_texts(plot.draw(None).axes[0]) == ["0", "−1.00", "−1.00", "1.00"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_runs(tmp_path):
    peaks, run_directories = [], [write_run(tmp_path, np.zeros(20_000), seed) for seed in range(12)]
    for count in (3, 12):
        tracemalloc.start()
        StudyLoader().load(run_directories[:count])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]
