"""Loading a training script, and a run's saved agents through it."""
