"""Times the training scripts beside a plain CleanRL-style port and a JAX peer. Neither shares code with the scripts."""
