#!/usr/bin/env python3
"""Evaluates saved agents in self-play or cross-play: python scripts/evaluate.py RUN [RUN ...]"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from decentralised_ppo.evaluation.cli import main

if __name__ == "__main__":
    sys.exit(main())
