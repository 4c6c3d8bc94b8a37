"""The progress bar of every command."""

import threading

import tqdm as library


class tqdm(library.tqdm):  # noqa: N801 (a drop-in replacement)
    """Uses a thread lock. The library's multiprocessing lock starts a resource tracker that outlives the command."""


tqdm.set_lock(threading.RLock())
