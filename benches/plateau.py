#!/usr/bin/env python3
"""Sweeps real llama.cpp with four slots and real Ollama with one, side by side."""

import subprocess
import tempfile
from pathlib import Path

from rig.tailwise import engine, parser

SWEEP = "--concurrency 1,2,4,8 --requests 16 --input 16 --output 24 --repeats 1 --warm-up 1"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--format", default="markdown")
    args = arguments.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        engine("llamacpp", Path(folder) / "llamacpp.log", slots=4) as llamacpp,
        engine("ollama", Path(folder) / "ollama.log") as ollama,
    ):
        command = [args.binary, "bench", *SWEEP.split(), "--model", "smollm2"]
        command += ["--url", f"llamacpp={llamacpp}", "--url", f"ollama={ollama}"]
        command += ["--slo", "ttft=3s,tpot=200ms", "--format", args.format]
        subprocess.run([*command, "--out", Path(folder) / "result.json"], check=True)


if __name__ == "__main__":
    main()
