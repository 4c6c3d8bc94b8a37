"""Helpers that the tests of the environments share."""

import io

import pettingzoo
import torch

from decentralised_ppo.games.roms import get_rom_directory


def make_atari(name, **kwargs):
    """Construct PettingZoo's own Atari environment."""
    return pettingzoo.make("parallel", f"atari/{name}", auto_rom_install_path=get_rom_directory(), **kwargs)


def save_and_load(state):
    """Serialise and deserialise `state` as a checkpoint does."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
