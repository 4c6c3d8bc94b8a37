"""Evaluates saved agents in self-play and cross-play, and records videos of them."""
