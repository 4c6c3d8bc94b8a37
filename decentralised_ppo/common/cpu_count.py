"""The number of CPU cores that are available."""

import os


def count_usable_cores() -> int:
    """Return the size of the CPU affinity mask. OMP_NUM_THREADS is ignored: it limits each run, not the number of runs."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_default_thread_count() -> int:
    """Return the thread count of one run when --threads is not given."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit), count_usable_cores()) if limit.isdigit() and int(limit) else count_usable_cores()
