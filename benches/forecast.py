#!/usr/bin/env python3
"""Checks the capacity that `tailwise plan` forecasts from a journal, on an emulated fleet."""

import contextlib
import tempfile
from pathlib import Path

from rig.processes import HOST, free_port, serving
from rig.tailwise import figures, gateway, parser

PROFILES = ("vllm-4090", "llamacpp-4090", "llamacpp-l40s")
WORKLOAD = ("--input", "lognormal:1500", "--output", "lognormal:60", "--shared-prefix", 0.25)
SLO = ("--slo", "ttft=1s,tpot=50ms")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rate", type=float, default=7, help="of the recorded traffic")
    arguments.add_argument("--requests", type=int, default=600)
    args = arguments.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        folder = Path(name)
        backends: list[str] = []
        for profile in PROFILES:
            port = free_port()
            emulate = [args.binary, "emulate", "--profile", profile, "--listen", f"{HOST}:{port}"]
            running.enter_context(serving(emulate, port, folder / f"{profile}.log"))
            backends += ["--backend", f"http://{HOST}:{port}"]
        with gateway(args.binary, folder / "data", *backends, *SLO) as url:
            bench = ["bench", "--url", url, *WORKLOAD, *SLO, "--repeats", 1]
            bench += ["--requests", args.requests]
            figures(args.binary, *bench, "--rate", args.rate, "--out", folder / "recorded.json")
            plan = figures(args.binary, "plan", "what-if", "--data-dir", folder / "data")
            search = figures(args.binary, *bench, "--search", "--out", folder / "search.json")
    forecast = plan["capacity"] or plan["capacity_at_least"]
    if forecast is None:
        raise SystemExit(" ".join(plan["withheld"]))
    measured = search["targets"][0]["highest_rates"][0]
    errors = ", ".join(f"{figure} {error:+.0%}" for figure, error in plan["errors"].items())
    print(f"Emulated. Recorded at {args.rate} requests a second, and replayed with: {errors}.")
    kind = "Forecast" if plan["capacity"] else "At least"
    print(f"{kind} {forecast:.1f}, measured {measured:.1f}: {forecast / measured - 1:+.0%}.")


if __name__ == "__main__":
    main()
