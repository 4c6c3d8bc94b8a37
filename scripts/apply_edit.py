#!/usr/bin/env python3
"""Writes a copy of the RAM script with one of the worked edits of docs/extending.md.

Usage: apply_edit.py HEADING COPY, as in: apply_edit.py "Add curiosity" my_copy.py
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[0] = str(ROOT := Path(__file__).resolve().parents[1])

from decentralised_ppo.errors import Stop, command, file_errors  # noqa: E402


def read_documented_edit(heading: str) -> tuple[list[list[str]], str]:
    """Return the replacements in the diff under `heading`, as old and new text, and the flags of the next command."""
    sections = (ROOT / "docs/extending.md").read_text("utf-8").split("\n## ")
    edits = {section.partition("\n")[0]: section for section in sections if "```diff\n" in section}
    if heading not in edits:
        raise Stop(f"docs/extending.md has no edit under the heading {heading!r}; choose from {', '.join(map(repr, edits))}")
    hunks = edits[heading].partition("```diff\n")[2].partition("```")[0].split("@@\n")
    sides = [["".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-"] for hunk in hunks]
    return sides, " ".join(re.findall(r"python my_copy.py (.*)", edits[heading]))


def apply_replacements(source: str, replacements: Sequence[Sequence[str]]) -> str:
    for old, new in replacements:
        if source.count(old) != 1:
            raise Stop(f"the edit needs exactly one occurrence of {old!r} in the script, which has {source.count(old)}")
        source = source.replace(old, new)
    return source


@command
def main(argv: list[str]) -> int:
    if len(argv) != 2:
        raise Stop('give a heading of docs/extending.md and the path of the copy, as in "Add curiosity" my_copy.py')
    source = apply_replacements((ROOT / "ppo_decentralised_ram.py").read_text("utf-8"), read_documented_edit(argv[0])[0])
    with file_errors(Path(argv[1])), open(argv[1], "x", encoding="utf-8") as file:
        file.write(source)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
