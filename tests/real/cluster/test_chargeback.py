"""Replicas' journals add up to one bill."""

import contextlib
import json
import sqlite3

import pytest

from harness.process import wait_for
from harness.replicas import call

PRICE = "models.m.price = { input = 1000, output = 4000 }"


def noted_replicas(gateway):
    with contextlib.closing(sqlite3.connect(gateway.data / "journal.db")) as journal:
        return journal.execute("SELECT max(replicas) FROM backend_costs").fetchone()[0]


def test_killed_replicas_folders_add_up_and_each_knows_of_the_other(start_replicas, stubs):
    replicas = start_replicas(2, stubs[:1], PRICE)
    for gateway in replicas:
        wait_for("a note of both", lambda it=gateway: call(it) and noted_replicas(it) == 2)
    for gateway in replicas:
        call(gateway)
        gateway.kill()
    requests = sum(len(gateway.records(1)) for gateway in replicas)
    folders = [str(gateway.data) for gateway in replicas]
    report = replicas[0].report("--by", "month", "--format", "json", "--data-dir", *folders)
    total = json.loads(report)["total"]
    assert (total["requests"], total["cost"]) == (requests, pytest.approx(0.05 * requests))
