"""Calls for the processes of test_bench_ahead.py. This module imports no torch, so they start at once."""

import os
import time


def meet(folder, name, count):
    """Returns once `count` calls have arrived, so only if they run at the same time."""
    (folder / name).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return os.getpid()
