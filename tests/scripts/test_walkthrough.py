"""docs/walkthrough.md, with its own edits and commands, at a tiny size."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from forked_process import ForkedPopen
from script_editing import make_edited_copy
from sweep_support import train_in_process
from training_support import ROOT

import plot_results
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.report import build
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep import cli

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/walkthrough.md").read_text("utf-8")
PROGRAMS = {"ppo-sweep": cli.main, "ppo-evaluate": evaluate, "ppo-plot-results": plot_results.main}
TINY = "--total-timesteps 256 --num-envs 4 --num-steps 32 --update-epochs 2 --num-minibatches 1 --actor-size 8 --critic-size 8"
SHRINK = {
    r"--seeds 1 2 ": "--seeds 1 ",
    r"(--seeds 1001 1002)[\d ]*": r"\1 ",
    r"--total-timesteps \S+": f"{TINY} --no-cuda --precision float32",
    r"learning-rate=\S+": "learning-rate=0.1,0.3",  # so that one update is enough to tell the settings apart
    r"--episodes \d+": "--episodes 2",
}


def list_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def list_commands():
    text = "".join(list_code_blocks("sh")).replace("\\\n", "")
    for large, small in SHRINK.items():
        text = re.sub(large, small, text)
    return [shlex.split(line) for line in text.splitlines()]


def list_edits():
    hunks = [hunk for block in list_code_blocks("diff") for hunk in block.split("@@\n")]
    return [["".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-"] for hunk in hunks]


def add_section_with_one_plot(report, section, prefix, tables, plots, add_section=build.Report.add_section):
    """Draw only the figure that the article includes, since drawing takes most of a report's time."""
    add_section(report, section, prefix, tables, [plot for plot in plots if plot.name == "return-by-timestep"])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The working directory after every command of the page but pdflatex."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("walkthrough"))
        patch.setattr(cli, "run_locally", train_in_process)
        patch.setattr(subprocess, "Popen", ForkedPopen)
        patch.setattr(build.Report, "add_section", add_section_with_one_plot)
        for program, *argv in list_commands():
            if program == "cp":
                assert argv[0] == "ppo_decentralised_ram.py"
                make_edited_copy(list_edits(), Path(argv[1]))
            elif program != "pdflatex":
                assert PROGRAMS[program](argv) == 0
        return Path.cwd()


def read_study(study):
    """Each run's settings and script, and its final return by the definition: the mean of the last tenth of episodes."""
    rows = []
    for run in study.glob("*/*/seed_*"):
        config, episodes = read_config(run), pd.read_csv(run / "episodes.csv")
        final = episodes.filter(like="return_").sum(axis=1).tail(max(1, len(episodes) // 10)).mean()
        settings = config["settings"]
        choice = settings["xi"][0], settings["learning_rate"], settings.get("logit_coef")
        rows.append((settings["regulariser"][0], config["script_name"], choice, settings["seed"], final))
    return pd.DataFrame(rows, columns=["method", "script", "choice", "seed", "final"])


def test_the_winners_of_the_grid_are_trained_on_fresh_seeds(directory):
    tuning, final = read_study(directory / "studies/tuning"), read_study(directory / "studies/final")
    assert tuning.groupby("method").choice.nunique().to_dict() == {"base": 2, "reco_neg": 2, "tsallis_neg": 8}
    assert len(final) == 6 and not set(final.seed) & set(tuning.seed)
    for run in final.itertuples():
        rivals = tuning[tuning.method == run.method]
        assert rivals.final.nunique() > 1
        assert run.choice in set(rivals[rivals.final > rivals.final.max() - 1e-9].choice)
        assert (run.script == "mine.py") == (run.method == "tsallis_neg")


def test_both_edits_change_what_is_learned(directory):
    runs = (directory / "studies/tuning").glob("*/tsallis_neg*/seed_1")
    assert len({tuple(pd.read_csv(run / "updates.csv")["actor_grad_norm_agent_0"]) for run in runs}) == 8


def test_the_copys_agents_meet_stock_ones(directory):
    result = json.loads((directory / "studies/final/evaluation-crossplay.json").read_text())
    scripts = [player.get("script_name") for player in result["players"]]
    assert ["mine.py", "ppo_decentralised_ram.py"] in [
        [scripts[seat] for seat in match["seats"]] for match in result["matches"]
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_article_compiles_with_no_overfull_box(directory):
    (directory / "article.tex").write_text(*list_code_blocks("latex"))
    logs = [subprocess.check_output(argv, cwd=directory, text=True) for argv in list_commands() if argv[0] == "pdflatex"]
    assert "article.pdf" in logs[-1] and not re.findall("Overfull.*|Warning.*", logs[-1])


@pytest.mark.parametrize("name", ["headline", "sampled-partners"])
def test_the_papers_tables_have_the_new_label(directory, name):
    assert "Tsallis & 2 &" in (directory / f"report/paper/simple_reference-{name}.tex").read_text()
