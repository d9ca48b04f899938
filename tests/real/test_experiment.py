import json
import statistics

import pytest

from harness.engine import MODEL
from harness.gateway import tailwise, write_config
from harness.requests import user

EXPERIMENT = f"""
[experiments.engines]
model = "{MODEL}"
control = "llamacpp"
metric = "tpot"
guardrail = "off"
arms.llamacpp = {{ backends = ["llamacpp"], share = 0.5 }}
arms.ollama = {{ backends = ["ollama"], share = 0.5 }}
"""
CONVERSATIONS = 120


def test_a_live_experiment_of_llamacpp_against_ollama_has_a_report(pool, start_gateway, tmp_path):
    engines = [pool["llamacpp"], pool["ollama"]]
    config = write_config(tmp_path, dict.fromkeys(engines, MODEL))
    config.write_text(config.read_text() + EXPERIMENT)
    gateway = start_gateway(*engines, flags=["--config", config])

    def turn(messages):
        raw = gateway.client.chat.completions.with_raw_response.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=4, stream=True
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in raw.parse())
        assert raw.headers["x-tailwise-arm"] == raw.headers["x-tailwise-backend"]
        return raw.headers["x-tailwise-arm"], [{"role": "assistant", "content": text}]

    arms = []
    for number in range(CONVERSATIONS):
        opening = user(f"Tell a long story about {number} boats.")
        arm, reply = turn(opening)
        assert turn(opening + reply + user("Go on."))[0] == arm
        arms.append(arm)
    tpots_ms = {engine.kind: [] for engine in engines}
    for record in gateway.records(2 * CONVERSATIONS):
        if record["tpot_us"] is not None:
            tpots_ms[record["backend"]].append(record["tpot_us"] / 1000)

    command = ["experiment", "report", "engines", "--config", config, "--data-dir", gateway.data]
    print(tailwise(*command, cwd=tmp_path).stdout)
    report = json.loads(tailwise(*command, "--format", "json", cwd=tmp_path).stdout)
    assert report["verdict"] != "invalid"
    effect = report["arms"][1]["comparison"]["effect"]
    control, other = (statistics.geometric_mean(tpots_ms[kind]) for kind in ("llamacpp", "ollama"))
    assert 1 + effect["estimate"] == pytest.approx(other / control, rel=0.01)
    for arm in report["arms"]:
        count = arms.count(arm["name"])
        assert (arm["conversations"], arm["requests"], arm["errors"]) == (count, 2 * count, 0)
        assert (arm["engines"], arm["quantizations"]) == ([arm["name"]], ["Q8_0"])
        percentiles = statistics.quantiles(tpots_ms[arm["name"]], n=100, method="inclusive")
        for percent in (50, 99):
            assert arm["tpot_ms"][f"p{percent}"] == pytest.approx(
                percentiles[percent - 1], rel=0.01
            )
    assert report["arms"][0]["cache_hit_rate"] > 0
    assert "tpot_ms.p50" in report["arms"][1]["differences"]


def test_an_arm_without_a_chat_template_is_stopped(pool, start_engine, start_gateway, tmp_path):
    sound = pool["llamacpp"]
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    broken = start_engine("llamacpp", "--chat-template", template)
    config = tmp_path / "tailwise.toml"
    config.write_text(f"""
        backends.sound.url = "{sound.url}"
        backends.broken.url = "{broken.url}"
        slo = {{ ttft = "10m", tpot = "10m" }}
        [experiments.x]
        model = "{MODEL}"
        control = "sound"
        metric = "e2e"
        arms.sound = {{ backends = ["sound"], share = 0.5 }}
        arms.broken = {{ backends = ["broken"], share = 0.5 }}
    """)
    gateway = start_gateway(sound, broken, flags=["--config", config])
    for number in range(45):
        gateway.client.chat.completions.create(
            model=MODEL,
            messages=user("What is the capital of France?"),
            temperature=0,
            max_tokens=2,
            extra_headers={"x-session-id": str(number)},
        )
    gateway.records(45)

    command = ["experiment", "report", "x", "--config", config, "--data-dir", gateway.data]
    print(tailwise(*command, cwd=tmp_path).stdout)
    report = json.loads(tailwise(*command, "--format", "json", cwd=tmp_path).stdout)
    assert (report["verdict"], report["unfair"]) == ("undecided", True)
    assert [arm["empty_rate"] for arm in report["arms"]] == [0, 1]
    assert report["arms"][1]["worse_on"] == ["empty", "prompt_count"]
    assert "broken answers worse than sound" in report["summary"]
    assert gateway.metric("tailwise_experiment_arm_stopped") == 1
