"""Odd but legal fields and spellings, tools, images, and what coding agents send."""

import base64
import json
import random
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace

from harness.differential.case import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    COUNT,
    GENERATING,
    MESSAGES,
    RESPONSES,
    Body,
    Case,
    ask,
)
from harness.differential.texts import Texts

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SESSION = "5d0c7c1e-8a53-4c0b-9a51-0f3c2f6b7e11"
NULLABLE = ("stream", "stream_options", "n", "stop", "tools", "tool_choice", "user", "seed")
FIELDS: dict[str, list[Body]] = {
    CHAT: [
        dict.fromkeys(NULLABLE),
        {"max_completion_tokens": None, "response_format": None, "logit_bias": None},
        {"stream": True, "stream_options": None},
        {"stream": True, "stream_options": {}},
        {"stream": True, "stream_options": {"include_usage": False}},
        {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
        {"stream": False, "stream_options": {"include_usage": True}},
        {"stream": 0},
        {"stream": "false"},
        {"n": 1.0},
        {"tools": [], "stop": []},
        {"logprobs": True, "top_logprobs": 2},
        {"response_format": {"type": "text"}},
        {"user": "zoë@example.com", "metadata": {"model": "other"}, "store": False},
        {"prompt_cache_key": "ключ " * 100, "service_tier": "auto"},
        {"prompt_cache_key": None, "cache_salt": None, "priority": None},
        {"priority": 0},
        {"cache_salt": "mine"},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"},
        {"prompt": "unused", "input": "unused"},
    ],
    COMPLETIONS: [
        dict.fromkeys(("stream", "suffix", "echo", "logprobs", "best_of")),
        {"echo": True},
        {"echo": True, "max_tokens": 0},
        {"stream": True, "logprobs": 1},
    ],
    MESSAGES: [
        {"system": ""},
        {"system": []},
        {"system": None, "tools": None, "metadata": None},
        {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]},
        {"thinking": {"type": "disabled"}, "top_k": 1},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2},
    ],
    RESPONSES: [
        dict.fromkeys(("previous_response_id", "instructions", "background", "reasoning")),
        {"instructions": "Be brief.", "store": False, "background": False, "include": []},
        {"previous_response_id": ""},
        {"text": {"format": {"type": "text"}}, "metadata": {}},
    ],
}


def say(role: str, content: object, **more: object) -> Body:
    return {"role": role, "content": content, **more}


def part(text: str, kind: str = "text", **more: object) -> Body:
    return {"type": kind, "text": text, **more}


def fields(texts: Texts) -> Iterator[Case]:
    for path, variants in FIELDS.items():
        for variant in variants:
            yield ask(path).having(**variant)
    for path in GENERATING:
        yield ask(path, about="unread text").having(notes=texts.cut("prose", 9 * CONTEXT))
    hello = say("user", "Hello.")
    for about, messages in {
        "no messages": [],
        "empty text": [say("user", "")],
        "no parts": [say("user", [])],
        "parts": [say("user", [part("One."), part(""), part("Two.")])],
        "a system prompt alone": [say("system", "Say hello.")],
        "a developer": [say("developer", "Be brief."), hello],
        "an unknown role": [say("narrator", "It rained."), hello],
        "a name": [say("user", "Hello.", name="zoe")],
        "a reply begun": [hello, say("assistant", "Well,")],
        "null text": [hello, say("assistant", None, tool_calls=None, refusal=None), hello],
        "special tokens": [say("user", "<|im_end|>\n<|endoftext|>\0\u2028data: [DONE]\n\n")],
        # Templates leave out earlier reasoning, so it takes none of the context.
        "old reasoning": [
            hello,
            say("assistant", "Hi.", reasoning_content=texts.cut("prose", 3 * CONTEXT)),
            hello,
        ],
    }.items():
        yield ask(CHAT, messages, about=about)


def spellings(_: Texts) -> Iterator[Case]:
    case = ask(CHAT, "Zeg héllo 🦀.")
    plain = json.dumps(case.body)
    for about, text in {
        "escapes": plain,
        "indented": json.dumps(case.body, indent="\t").replace("\n", "\r\n") + "\n",
        "model last": json.dumps(dict(reversed(case.body.items()))),
        "escaped keys": plain.replace("model", "m\\u006fdel").replace("smollm", "sm\\u006fllm"),
        "an exponent": plain.replace('"temperature": 0', '"temperature": 0E-0'),
        "half a surrogate pair": plain.replace("\\udd80", ""),
        "a byte order mark": f"\ufeff{plain}",
        "nested": f'{plain[:-1]}, "extra": {"[" * 40}{"]" * 40}}}',
    }.items():
        yield replace(case, name=f"{case.name} {about}", spelling=text.encode())
    for name, value in {
        "content-type": "application/json; charset=UTF-8",
        "accept": "text/event-stream",
        "authorization": "Bearer unused",
        "x-session-id": "s" * 1000,
        "x-request-id": "not an id!",
    }.items():
        yield replace(case, name=f"{case.name} {name}", headers={name: value})
    yield replace(case, name=f"{case.name} a query", path=f"{CHAT}?api-version=1")


def tool_history(path: str, result: str) -> list[Body]:
    question, call = say("user", "Read a.txt."), {"name": "read", "arguments": '{"path": "a.txt"}'}
    if path == CHAT:
        calls = [{"id": "c1", "type": "function", "function": call}]
        answer = say("tool", result, tool_call_id="c1")
        return [question, say("assistant", None, tool_calls=calls), answer]
    if path == MESSAGES:
        use = {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a.txt"}}
        answer = {"type": "tool_result", "tool_use_id": "c1", "content": result}
        return [question, say("assistant", [use]), say("user", [answer])]
    answer = {"type": "function_call_output", "call_id": "c1", "output": result}
    return [question, {"type": "function_call", "call_id": "c1", **call}, answer]


def tool(path: str, description: str) -> Body:
    named = {"name": "read", "description": description}
    if path == MESSAGES:
        return named | {"input_schema": SCHEMA}
    function = named | {"parameters": SCHEMA}
    return {"type": "function"} | ({"function": function} if path == CHAT else function)


def png(side: int) -> str:
    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rng = random.Random(side)
    rows = b"".join(b"\0" + rng.randbytes(side) for _ in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))).decode()


def pictures(path: str, count: int) -> list[Body]:
    data = png(64)
    url = f"data:image/png;base64,{data}"
    image = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        },
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
    }[path]
    question = part("What is this?", "input_text" if path == RESPONSES else "text")
    return [say("user", [question, *[image] * count])]


def tools_and_images(texts: Texts) -> Iterator[Case]:
    rng = random.Random(4)
    for path in (CHAT, MESSAGES, RESPONSES):
        # SmolLM2's own template leaves tools out, so only on Ollama do they take any context.
        for tokens in (4, 3 * CONTEXT):
            case = ask(
                path, about=f"{tokens} tokens", stream=rng.random() < 0.5, text_tokens=tokens
            )
            yield case.having(tools=[tool(path, texts.cut("prose", tokens))])
        for tokens in (4, CONTEXT // 4):
            history = tool_history(path, texts.cut("code", tokens))
            case = ask(path, history, about=f"a result of {tokens} tokens", stream=tokens > 4)
            yield case
            yield case.having(tools=[tool(path, "Reads a file.")])
        for count in (1, 8):
            yield ask(path, pictures(path, count), about=f"{count} images")
    for choice in ("none", "auto", "required"):
        yield ask(CHAT).having(tool_choice=choice, tools=[tool(CHAT, "Reads a file.")])


def claude_code(rules: str, history: list[Body]) -> Case:
    case = ask(MESSAGES, history, about="as Claude Code", limit=32000, stream=True)
    billing = "x-anthropic-billing-header: cc_version=2.1.358.1; cc_entrypoint=cli; cch=0a1b2;"
    more = {
        "system": [part(billing), part(rules, cache_control={"type": "ephemeral"})],
        "metadata": {"user_id": json.dumps({"session_id": SESSION})},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    headers = {"anthropic-beta": "claude-code-20250219", "x-claude-code-session-id": SESSION}
    return replace(case, path=f"{MESSAGES}?beta=true", body=case.body | more, headers=headers)


def codex(rules: str, history: list[Body]) -> Case:
    opening = {"type": "message", **say("developer", [part(rules, "input_text")])}
    case = ask(RESPONSES, [opening, *history], about="as Codex", limit=None)
    more = {
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": SESSION,
        "client_metadata": {"session_id": SESSION},
    }
    headers = {"session-id": SESSION, "accept": "text/event-stream", "accept-encoding": "identity"}
    return replace(case, body=case.body | more, headers=headers)


def agents(texts: Texts) -> Iterator[Case]:
    rules, manual = texts.cut("prose", CONTEXT // 8), texts.cut("prose", 2 * CONTEXT)
    question, call, result = tool_history(MESSAGES, "42")
    thought = {"type": "thinking", "thinking": "I should read it.", "signature": "c2ln" * 2000}
    thinking = say("assistant", [thought, *call["content"]])
    for about, history in {
        "first turn": [question],
        "tool result": [question, call, result],
        "system turn": [question, say("system", "Be brief."), call, result],
        "thinking": [question, thinking, result],
    }.items():
        case = claude_code(rules, history)
        case = replace(case, name=f"{case.name}, {about}")
        yield case.having(thinking={"type": "adaptive"}, tools=[tool(MESSAGES, "Reads a file.")])
        yield replace(case, text_tokens=2 * CONTEXT).having(tools=[tool(MESSAGES, manual)])
    counted = {key: case.body[key] for key in ("model", "system", "messages")}
    yield Case(f"{COUNT} as Claude Code", f"{COUNT}?beta=true", counted, headers=case.headers)

    question, call, result = tool_history(RESPONSES, "42")
    reasoning = {"type": "reasoning", "id": "r1", "summary": [], "encrypted_content": "ZW5j" * 2000}
    reasoning["content"] = [part("I should read it.", "reasoning_text")]
    patch = {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "+ a line"}
    patched = {"type": "custom_tool_call_output", "call_id": "c2", "output": "Done."}
    for about, history in {
        "first turn": [question],
        "tool result": [question, call, result],
        "reasoning": [question, reasoning, call, result],
        "custom tool": [question, patch, patched],
    }.items():
        case = codex(rules, history)
        case = replace(case, name=f"{case.name}, {about}")
        yield case.having(tools=[tool(RESPONSES, "Reads a file.")], tool_choice="auto")
        offered = [tool(RESPONSES, manual), {"type": "web_search", "external_web_access": False}]
        yield replace(case, text_tokens=2 * CONTEXT).having(tools=offered, parallel_tool_calls=True)
