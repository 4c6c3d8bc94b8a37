#!/usr/bin/env python3
"""Run a whole study: seeds, tune, ablate or round-robin. See `--help` and docs/studies.md."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # instead of scripts/, where runs could not find an environment

from decentralised_ppo.sweep.cli import main  # noqa: E402

if __name__ == "__main__":
    sys.exit(main())
