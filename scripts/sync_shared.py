#!/usr/bin/env python3
"""Copies the shared blocks of ppo_decentralised_ram.py into ppo_decentralised_pixel.py."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE, COPY = ROOT / "ppo_decentralised_ram.py", ROOT / "ppo_decentralised_pixel.py"
BLOCK = re.compile(r"^# >>> shared.*?^# <<< shared$", re.DOTALL | re.MULTILINE)


def copy_shared_blocks(source: str, copy: str) -> str:
    blocks = BLOCK.findall(source)
    if not blocks or len(blocks) != len(BLOCK.findall(copy)):
        raise SystemExit("error: the two scripts need the same number of '# >>> shared' ... '# <<< shared' blocks")
    return BLOCK.sub(lambda _: blocks.pop(0), copy)


if __name__ == "__main__":
    COPY.write_text(copy_shared_blocks(SOURCE.read_text("utf-8"), COPY.read_text("utf-8")), "utf-8")
