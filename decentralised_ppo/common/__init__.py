"""Signals, CPU counts, threads, progress bars and small numeric functions."""
