"""--paper: what it writes, and that LaTeX compiles it."""

import re
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest
from synthetic_runs import BASE, COPY, RECO, write_evaluation, write_seeds

import plot_results
from decentralised_ppo.report import paper
from decentralised_ppo.report.charts import Chart, Line, Panel
from decentralised_ppo.report.markup import Table
from decentralised_ppo.report.style import COLUMN_WIDTH, Plot

LONG_NAME = "a_regulariser_with_a_very_long_name_and_50%_of_#signs&λ"


@pytest.fixture(scope="module")
def paper_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper")
    write_seeds(root / "runs", [-2000, -2200, -2100])
    write_seeds(root / "runs", [-1000, -1100, -1300], [RECO])
    write_seeds(root / "runs", [-3000, -3300, -3100], [(LONG_NAME, -0.001, 20)], config=COPY)
    players = [(method, seed) for method in (BASE, RECO) for seed in range(3)]
    matches = {pair: (-500 - 70 * pair[0], -500 - 90 * pair[1] ** 2) for pair in product(range(6), repeat=2)}
    write_evaluation(root / "runs/evaluation.json", players, matches)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plot, "render_for_screen", lambda plot: (b"", b""))
        assert plot_results.main([str(root / "runs"), "--out", str(root / "out"), "--paper"]) == 0
    return root / "out/paper"


@pytest.mark.slow
def test_figures_have_a_journals_widths_and_no_type_3_font(paper_directory):
    for size, points in (("column", 234), ("page", 486)):
        files = list(paper_directory.glob(f"*-{size}.pdf"))
        assert {f"game-{name}-{size}" for name in ("return-by-timestep", "sampled-seed-matrix")} <= {
            path.stem for path in files
        }
        for content in (path.read_bytes() for path in files):
            assert f"/MediaBox [ 0 0 {points} ".encode() in content
            assert b"/CIDFontType2" in content and b"/Type3" not in content and b"/Subtype /Image" not in content


@pytest.mark.slow
def test_the_best_is_bold(paper_directory):
    (bold,) = [line for line in (paper_directory / "game-headline.tex").read_text().splitlines() if r"\textbf" in line]
    assert bold.startswith("RECO") and r"\textbf{\boldmath $-$1133.33 $\pm$ 379.46}" in bold


def test_lines_differ_without_colour():
    x = np.arange(3.0)
    lines = [Line(name, colour, x, x, x, x) for name, colour in (("a", "red"), ("b", "green"), ("c", "blue"))]
    drawn = Chart("", "timestep", [Panel("", "", lines)]).draw(COLUMN_WIDTH).axes[0].lines
    assert len({line.get_marker() for line in drawn}) == len({line.get_linestyle() for line in drawn}) == 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_everything_fits_a_two_column_article(paper_directory):
    rows = [{"Setting": f"{LONG_NAME} {row}"} | dict.fromkeys("abcdefg", "−1234.56 [−2345.67, −123.45]") for row in range(41)]
    large = "".join(
        rf"\begin{{{float_type}}}{latex}\caption{{Large}}\end{{{float_type}}}\clearpage"
        for float_type, latex in paper.render_table(Table("large", "", rows))
    )
    # Without the preview's own margins, since the plain article class is narrower.
    text = re.sub(r".*\{geometry\}\n", "", (paper_directory / "preview.tex").read_text())
    (paper_directory / "article.tex").write_text(text.replace(r"\end{document}", rf"\clearpage{large}\end{{document}}"))
    result = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "article"], cwd=paper_directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert not re.findall("Overfull.*|Float too large.*", result.stdout)
