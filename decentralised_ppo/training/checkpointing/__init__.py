"""Saving and restoring every object that a training script can reach, as JSON and tensors."""
