"""Prepares this process, and those that it starts, for a measurement."""

import os
import resource
import signal


def unwind_on_sigterm() -> None:
    """So that the servers are stopped too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def raise_file_limit() -> int:
    """Returns the limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def set_core_aside() -> int:
    """Returns a core that this process, and what it starts from now on, keeps off if it can."""
    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [core])
    return core
