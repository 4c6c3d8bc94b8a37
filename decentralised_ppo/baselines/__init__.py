"""The centralised and value-based methods of Lee, Subramanian and Crowley (2021). See docs/baselines.md."""

from pathlib import Path

# The algorithms in each family's file, as the paper spells them. This module must not import torch: sweeps and reports read it.
FAMILIES = {
    "mappo": ("MAPPO", "RMAPPO", "PPO"),
    "dqn": ("DQN", "DRON"),
    "qmix": ("QMIX", "DRQN"),
    "coma": ("COMA", "CommNet"),
    "maddpg": ("MADDPG",),
}
FAMILY_BY_ALGORITHM = {name.lower(): family for family, names in FAMILIES.items() for name in names}

BASELINES_DIRECTORY = Path(__file__).parent
FAMILY_FILES = {family: BASELINES_DIRECTORY / f"{family}.py" for family in FAMILIES}
# A run's code hash covers these modules, and its family's file or the user's copy of that file.
SHARED_MODULES = ("flags", "networks", "play", "random_play", "replay", "rivalry", "running", "team", "turns")
SHARED_FILES = [BASELINES_DIRECTORY / f"{name}.py" for name in SHARED_MODULES]
