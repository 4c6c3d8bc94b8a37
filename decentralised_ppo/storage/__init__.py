"""The run directory and the study directory on disk."""
