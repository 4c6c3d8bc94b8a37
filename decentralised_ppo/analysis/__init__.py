"""Reads runs and computes their groups, metrics and statistics. Nothing here draws or imports torch."""
