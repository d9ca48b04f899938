"""Real agents and SDKs, through the gateway, on two scripted engines."""

import asyncio
import json

import agents
import anthropic
import openai
import pytest

from harness.agents import ClaudeCode, Codex, Tripwire
from harness.gateway import BINARY, Gateway
from harness.process import PATIENCE_S, Process
from harness.requests import user

CONTEXT = 32_768
KEY = "a-made-up-key-for-agents"
CONFIG = """
[backends.a]
url = "{}"
[backends.b]
url = "{}"
[models.coder]
aliases = ["claude-*"]
[tenants.team]
keys = ["{}"]
"""

NATIVE = ["vllm", "llamacpp", "ollama", "sglang"]
CHAT_ONLY = "tgi"

each_engine = pytest.mark.parametrize("face", NATIVE)
chat_only = pytest.mark.parametrize("face", [CHAT_ONLY])


@pytest.fixture
def serve(tmp_path, cleanup, face):
    def serve(rules):
        script, config = tmp_path / "script.json", tmp_path / "tailwise.toml"
        script.write_text(json.dumps(rules))
        command = [BINARY, "emulate", *["--profile", "vllm-4090"] * 2, "--engine", face]
        command += ["--model", "coder", "--context", CONTEXT, "--script", script]
        command += ["--speed", 20, "--listen", "127.0.0.1:0"]
        engines = cleanup.enter_context(Process(command, tmp_path / "engines.log"))
        urls = engines.logged(r"--backend (\S+) --backend (\S+)\n").groups()

        config.write_text(CONFIG.format(*urls, KEY))
        gateway = cleanup.enter_context(Gateway(tmp_path, "--config", config))
        cleanup.callback(lambda: print(gateway.log()))
        gateway.wait_until_ready(backends=2)
        return gateway

    return serve


@pytest.fixture
def start(tmp_path, cleanup, serve):
    tripwire = cleanup.enter_context(Tripwire())

    def start(agent_type, rules):
        gateway = serve(rules)
        return agent_type(tmp_path / "home", gateway.url, KEY, tripwire.url), gateway

    yield start
    assert tripwire.seen == []


def all_records(gateway):
    gateway.wait_until(lambda: gateway.metric("tailwise_backend_in_flight") == 0)
    return gateway.records(gateway.metric("tailwise_requests_total"))


@pytest.mark.parametrize("face", [*NATIVE, CHAT_ONLY])
@pytest.mark.parametrize("agent_type", [ClaudeCode, Codex])
def test_an_agent_finishes_a_task_on_one_backend(start, agent_type, face):
    # Each step waits for what the last one's command printed.
    agent, gateway = start(
        agent_type,
        [
            {"when": "Find the number", **agent_type.shell("cat first.txt")},
            {"when": "see the second file", **agent_type.shell("cat second.txt")},
            {"when": "it is 4217", "say": "The number is 4217."},
            {
                "when": "Write it down",
                **agent_type.shell("echo 4217 > out.txt && echo now on disk"),
            },
            {"when": "now on disk", "say": "It is in out.txt."},
            {"say": "I am lost."},
        ],
    )
    (agent.work / "first.txt").write_text("see the second file")
    (agent.work / "second.txt").write_text("it is 4217")

    assert agent.ask("Find the number.")[:2] == (0, "The number is 4217.")
    assert agent.ask("Write it down.")[:2] == (0, "It is in out.txt.")

    assert (agent.work / "out.txt").read_text() == "4217\n"
    records = all_records(gateway)
    assert [record["status"] for record in records] == [200] * 5
    assert len({record["backend"] for record in records}) == 1
    assert {record["translated"] for record in records} == {face == CHAT_ONLY}
    for record in records[1:]:
        assert record["predicted_cached_tokens"] > record["prompt_tokens"] / 2
        if face not in ("ollama", CHAT_ONLY):
            assert record["cached_tokens"] > record["prompt_tokens"] / 2


WEATHER = [
    {"when": "Is it warm", "call": "weather", "arguments": {"city": "Den Haag", "days": 2}},
    {"when": "21 degrees in Den Haag", "say": "Yes, it is warm."},
    {"say": "I am lost."},
]
QUESTION, ANSWER = "Is it warm?", "Yes, it is warm."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
CLIENT = {"api_key": KEY, "max_retries": 0, "timeout": PATIENCE_S}


def weather(city: str, days: int) -> str:
    return f"21 degrees in {city} for {days} days"


@chat_only
def test_anthropics_sdk_accumulates_a_translated_tool_call(serve):
    client = anthropic.Anthropic(base_url=serve(WEATHER).url, **CLIENT)

    def ask(messages):
        request = {"model": "coder", "max_tokens": 100, "messages": messages}
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        with client.messages.stream(**request, tools=tools) as stream:
            return stream.get_final_message()

    first = ask(user(QUESTION))
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    second = ask(
        [*user(QUESTION), {"role": "assistant", "content": first.content}, *user([result])]
    )

    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert [block.text for block in second.content] == [ANSWER]
    assert second.usage.input_tokens > first.usage.input_tokens > 0


@chat_only
def test_openais_sdk_accumulates_a_translated_tool_call(serve):
    client = openai.OpenAI(base_url=f"{serve(WEATHER).url}/v1", **CLIENT)

    def ask(items):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        with client.responses.stream(model="coder", input=items, tools=tools) as stream:
            snapshots = [event.snapshot for event in stream if event.type.endswith(".delta")]
            return snapshots[-1], stream.get_final_response()

    arguments, first = ask(user(QUESTION))
    (call,) = first.output
    output = weather(**json.loads(arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    text, second = ask([*user(QUESTION), call, result])

    assert arguments == call.arguments
    assert text == second.output_text == ANSWER
    assert second.usage.input_tokens > first.usage.input_tokens > 0


@chat_only
def test_the_agents_sdk_finishes_a_task_streamed_or_not(serve):
    gateway = serve(WEATHER)
    # It would send its traces to OpenAI.
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", **CLIENT) as client:
            model = agents.OpenAIResponsesModel("coder", client)
            tools = [agents.function_tool(weather)]
            agent = agents.Agent("Forecaster", instructions="Be brief.", model=model, tools=tools)
            whole = await agents.Runner.run(agent, QUESTION)
            streamed = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in streamed.stream_events():
                pass
            return whole.final_output, streamed.final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert [(it["endpoint"], it["translated"]) for it in gateway.records(4)] == [
        ("responses", 1)
    ] * 4


def start_reading(start, agent_type, chapters):
    """`chapters` are lengths in words. The script reads one a step, or the last after a summary."""

    def read(number):
        return agent_type.shell(f"cat {number}.txt")

    last = len(chapters)
    agent, gateway = start(
        agent_type,
        [
            {"when": agent_type.compaction_prompt, "say": "<summary>I am reading.</summary>"},
            {"when": f"End of chapter {last}.", "say": "I have read the book."},
            *({"when": f"End of chapter {n}.", **read(n + 1)} for n in range(last - 1, 0, -1)),
            {"when": "I am reading", **read(last)},
            {"when": "Read the book", **read(1)},
            {"say": "I am lost."},
        ],
    )
    for number, words in enumerate(chapters, 1):
        # Short words, as Codex keeps only 10 kB of what a command prints.
        text = "a b c d e f g h i j\n" * (words // 10)
        (agent.work / f"{number}.txt").write_text(f"{text}End of chapter {number}.")
    return agent, gateway


def assert_stayed_and_compacted(gateway):
    records = all_records(gateway)
    statuses = [record["status"] for record in records]
    assert set(statuses) == {200, 400}
    # Once the summary has replaced the history, little of the conversation is cached anywhere.
    summary = statuses.index(200, statuses.index(400))
    assert len({it["backend"] for it in records[: summary + 1] if it["status"] == 200}) == 1
    served = [record for record in records if record["status"] == 200]
    longest = max(record["prompt_tokens"] for record in served)
    assert served[-1]["prompt_tokens"] < CONTEXT * 0.75 < longest


@pytest.mark.parametrize("face", [*NATIVE, CHAT_ONLY])
def test_claude_code_compacts_on_an_overflow_and_goes_on(start):
    agent, gateway = start_reading(start, ClaudeCode, [3_000] * 10)

    assert agent.ask("Read the book.")[:2] == (0, "I have read the book.")

    assert_stayed_and_compacted(gateway)


@each_engine
def test_codex_trims_its_history_on_an_overflow_and_goes_on(start):
    # Codex compacts only if it knows the context, and then at 90% of it. The two long chapters take
    # it from below that mark to where even its request for a summary overflows.
    agent, gateway = start_reading(start, Codex, [4_200] * 5 + [4_900, 4_900, 100])

    turn = agent.ask("Read the book.", "--config", f"model_context_window={CONTEXT}")

    assert turn[:2] == (0, "I have read the book.")
    assert_stayed_and_compacted(gateway)


@pytest.mark.parametrize("face", ["vllm"])
def test_codex_names_the_overflow_if_it_does_not_know_the_context(start):
    agent, _ = start_reading(start, Codex, [4_900] * 7)

    turn = agent.ask("Read the book.")

    assert turn.status == 1
    assert "ran out of room" in turn.log
