#!/usr/bin/env python3
"""Print what training will receive from an environment: python scripts/check_game.py ENV"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from decentralised_ppo.training.check_env import main

if __name__ == "__main__":
    sys.exit(main())
