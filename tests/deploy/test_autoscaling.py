"""The examples' queries. test_kubernetes.py applies the objects."""

import json

import pytest
import yaml

from harness.deploy import DEPLOY
from harness.process import run


def load(name):
    return list(yaml.safe_load_all((DEPLOY / f"autoscaling/{name}.yaml").read_text()))


def keda_query():
    return load("keda")[0]["spec"]["triggers"][0]["metadata"]["query"]


def adapter_query():
    metric = load("hpa")[0]["spec"]["metrics"][0]["external"]["metric"]
    (rule,) = load("prometheus-adapter")[0]["rules"]["external"]
    assert rule["seriesQuery"] == metric["name"]
    matchers = ",".join(f'{key}="{it}"' for key, it in metric["selector"]["matchLabels"].items())
    query = rule["metricsQuery"].replace("<<.Series>>", metric["name"])
    return query.replace("<<.LabelMatchers>>", matchers)


@pytest.mark.parametrize("query", [keda_query, adapter_query])
def test_the_query_gives_one_models_need_once_and_nothing_until_it_is_measured(query, tmp_path):
    needs = [("qwen3-8b", 0, 2.5), ("qwen3-8b", 1, 2.25), ("another", 0, 7)]
    series = [
        {"series": f'tailwise_backends_needed{{model="{model}",pod="{pod}"}}', "values": f"_ {it}"}
        for model, pod, it in needs
    ]
    need = {"labels": '{model="qwen3-8b"}', "value": 2.5}
    cases = [
        {"expr": query(), "eval_time": "0m", "exp_samples": []},
        {"expr": query(), "eval_time": "1m", "exp_samples": [need]},
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yml")


def test_both_autoscalers_scale_the_engines_alike():
    (keda,), (hpa,) = ([it["spec"] for it in load(name)] for name in ("keda", "hpa"))
    _, engines = load("engines")
    targets = {it["scaleTargetRef"]["name"] for it in (keda, hpa)}
    assert targets == {engines["metadata"]["name"]}
    # Only the HPA meets the API server, which lacks KEDA's resource definition.
    assert keda["advanced"]["horizontalPodAutoscalerConfig"]["behavior"] == hpa["behavior"]
