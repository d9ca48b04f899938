"""Replicas share rollouts, and pass on the scores of each other's requests."""

import contextlib
import sqlite3

from harness.process import wait_for
from harness.replicas import call, reload
from harness.web import fetch

EXPERIMENT = """
experiments.x.model = 'm'
experiments.x.control = 'old'
experiments.x.arms.old = { backends = ['b0'], share = 0.5 }
experiments.x.arms.new = { backends = ['b1'], share = 0.5 }
"""
POOL = "models.m.policy = 'round-robin'"


def serving(gateway):
    return {call(gateway, f"topic {nth}").headers["x-tailwise-backend"] for nth in range(10)}


def scores(gateway):
    with contextlib.closing(sqlite3.connect(gateway.data / "journal.db")) as journal:
        return [score for (score,) in journal.execute("SELECT score FROM feedback")]


def test_a_score_and_a_promotion_reach_every_replica(start_replicas, stubs):
    a, b = start_replicas(2, stubs[:2], POOL + EXPERIMENT)
    score = {"request_id": call(a).headers["x-request-id"], "score": 0.5}
    assert fetch(f"{b.url}/v1/feedback", score, "key")[0] == 202
    wait_for("the score", lambda: scores(a) == [0.5], 60)
    assert scores(b) == []

    assert fetch(f"{a.admin_url}/api/experiments/x/arms/new/promote", {}, "key")[0] == 204
    wait_for("the promotion", lambda: serving(b) == {"b1"}, 60)
    reload(a, EXPERIMENT, "")
    (newcomer,) = start_replicas(1, stubs[:2], POOL)
    wait_for("the loser to be left out", lambda: serving(newcomer) == {"b1"}, 60)
    assert serving(a) == serving(b) == {"b1"}
