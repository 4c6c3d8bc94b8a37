"""The docs point only at what exists."""

import re
import subprocess

import pytest
from training_support import ROOT

from decentralised_ppo import games, gru, training

PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "results/*.md", "results/*/README.md") for page in ROOT.glob(pattern))
SOURCE = "\n".join(path.read_text("utf-8") for path in [*ROOT.glob("*.py"), *ROOT.glob("decentralised_ppo/**/*.py")])


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_names_resolve(page):
    text = page.read_text()
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), link
    for name in re.findall(r"`([A-Z][a-z]\w*\.[a-z_]+)`", text):
        owner, _, member = name.partition(".")
        assert re.search(rf"^class {owner}\b(.*\n)((    .*)?\n)*?    (def )?{member}\b", SOURCE, re.MULTILINE), name


@pytest.mark.parametrize("name", ["quickstart", "claims", "readings", "premise", "entropy_study", "baselines_study"])
def test_a_script_that_chains_commands_answers_help_and_stops(name, tmp_path):
    script = ROOT / f"scripts/{name}.sh"
    done = subprocess.run([script, "--jobs", "1", "--help"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr
    assert done.stdout and all(f"# {line}".strip() in script.read_text() for line in done.stdout.splitlines())


def test_the_interface_page_lists_every_public_name():
    page = (ROOT / "docs/interface.md").read_text("utf-8")
    assert not [name for module in (games, gru, training) for name in module.__all__ if f"`{name}`" not in page]
