#!/usr/bin/env python3
"""Checks `tailwise bench` and `tailwise report` against `vllm bench serve`, on one llama-server."""

import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from rig.tailwise import ENGINES, engine, figures, gateway, parser

TOKENIZER = ENGINES / "models/SmolLM2-135M-Instruct"
INPUT, OUTPUT, REQUESTS = 64, 16, 24
COLUMNS = ("Prompt tokens", "Output tokens", "Median TTFT, ms", "Median TPOT, ms")

Figures = tuple[float, float, float, float]


def of_row(row: Any) -> Figures:
    return row["prompt_tokens"], row["output_tokens"], row["ttft_ms"]["p50"], row["tpot_ms"]["p50"]


def vllm_bench(url: str, folder: Path, seed: int) -> Figures:
    flags = {
        "base-url": url,
        # For llama.cpp's completions it ignores the usage, and tokenizes the reply again.
        "backend": "openai-chat",
        "endpoint": "/v1/chat/completions",
        "model": "smollm2",
        "tokenizer": TOKENIZER,
        "dataset-name": "random",
        "random-input-len": INPUT,
        "random-output-len": OUTPUT,
        "num-prompts": REQUESTS,
        "max-concurrency": 1,
        "ready-check-timeout-sec": 0,
        "seed": seed,
        "result-filename": folder / "vllm.json",
    }
    command = [str(ENGINES / "vllm/bin/vllm"), "bench", "serve", "--save-result", "--ignore-eos"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    subprocess.run(command, env=os.environ | offline, check=True, stdout=subprocess.DEVNULL)
    result = json.loads((folder / "vllm.json").read_text())
    tokens = result["total_input_tokens"], result["total_output_tokens"]
    return (*tokens, result["median_ttft_ms"], result["median_tpot_ms"])


def tailwise_bench(binary: Path, url: str, folder: Path) -> Figures:
    flags: list[object] = ["--url", url, "--tokenizer", TOKENIZER]
    flags += ["--input", INPUT, "--output", OUTPUT, "--requests", REQUESTS, "--concurrency", 1]
    flags += ["--repeats", 1, "--warm-up", 0, "--out", folder / "bench.json"]
    return of_row(figures(binary, "bench", *flags)["targets"][0]["points"][0]["figures"])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--repeats", type=int, default=3)
    args = arguments.parse_args()
    runs: dict[str, list[Figures]] = {}
    with tempfile.TemporaryDirectory() as name, engine("llamacpp", Path(name) / "log") as backend:
        for repeat in range(args.repeats):
            for client in ("vllm bench serve", "tailwise bench"):
                folder = Path(name) / f"{client} {repeat}"
                with gateway(args.binary, folder, "--backend", backend) as url:
                    if client == "tailwise bench":
                        measured = tailwise_bench(args.binary, url, folder)
                    else:
                        measured = vllm_bench(url, folder, seed=repeat)
                reported = of_row(figures(args.binary, "report", "--data-dir", folder)["total"])
                runs.setdefault(f"`{client}`", []).append(measured)
                runs.setdefault(f"`tailwise report` of `{client}`", []).append(reported)
    print(f"| | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for label, repeats in runs.items():
        prompt, output, *times = zip(*repeats, strict=True)
        medians = [f"{statistics.median(it):.1f} ({min(it):.1f}-{max(it):.1f})" for it in times]
        print(f"| {label} | {sum(prompt)} | {sum(output)} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
