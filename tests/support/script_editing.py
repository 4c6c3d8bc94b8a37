"""Edited copies of the RAM script."""

from training_support import ROOT

from decentralised_ppo.policies.script_loading import load_script
from scripts.apply_edit import apply_replacements

RELEASED_SOURCE = (ROOT / "tests/data/release_0_5_1/scripts/ppo_decentralised_ram.txt").read_text("utf-8")
SOURCE = (ROOT / "ppo_decentralised_ram.py").read_text("utf-8")


def make_edited_copy(replacements, path, source=SOURCE):
    path.write_text(apply_replacements(source, replacements), "utf-8")
    return load_script(path)
