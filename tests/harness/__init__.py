"""Starts and observes servers, for tests/real, tests/deploy and the scripts in benches.

Those run in different environments, so what they share imports only the standard library.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
