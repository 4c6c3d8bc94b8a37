"""Vector environments behind one interface. An environment's packages are imported only when it is requested."""

from decentralised_ppo.games.factory import make_games
from decentralised_ppo.games.interface import Games, GameSpec, Seat, Step, View, game_seeds

__all__ = ["GameSpec", "Games", "Seat", "Step", "View", "game_seeds", "make_games"]
