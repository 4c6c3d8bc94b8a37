"""Whole studies, on one machine or on Slurm."""
