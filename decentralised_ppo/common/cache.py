"""The directory that holds compiled code between runs."""

import os
from pathlib import Path

CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "decentralised_ppo")
