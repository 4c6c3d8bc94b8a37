"""The keys that the package adds to a module's __dict__. They depend on the hardware, so they are not a script's state."""

AUTOCAST = "autocast_dtype"
# `select_kernel` sets all of these, and they survive a copy. A dtype of None means no kernel.
DTYPE, FUSED, CELL, CACHE = "kernel_dtype", "kernel_fused", "kernel_cell", "kernel_cache"
PACKAGE_KEYS = (AUTOCAST, DTYPE, FUSED, CELL, CACHE)
