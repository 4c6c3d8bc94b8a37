"""PettingZoo and Gymnasium environments behind the vector environment interface."""
