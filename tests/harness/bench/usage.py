"""Reads the CPU time and memory of a process and its descendants, on Linux."""

import ctypes
import os
import re
import time
from pathlib import Path

from harness.process import family

LIBC = ctypes.CDLL(None)


def cpu_seconds(root: int) -> float:
    """User and system time. A process's clock, unlike /proc, is finer than a 10 ms tick."""
    total = 0.0
    for pid in family(root):
        clock = ctypes.c_int()
        if error := LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        total += time.clock_gettime(clock.value)
    return total


def peak_megabytes(root: int) -> float:
    """The sum of each process's peak resident memory."""
    return status_megabytes(root, "VmHWM")


def resident_megabytes(root: int) -> float:
    return status_megabytes(root, "VmRSS")


def status_megabytes(root: int, field: str) -> float:
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in family(root))
    return sum(map(int, re.findall(rf"{field}:\s+(\d+) kB", statuses))) * 1024 / 1e6
