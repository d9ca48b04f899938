"""A backend that does no work: python3 stub.py PORT

It answers a chat at once or, if asked to stream, with `max_tokens` chunks at an engine's pace.
"""

import asyncio
import contextlib
import json
import re
import sys
from typing import Any

CHUNK_GAP_S = 0.01
MODELS = {"object": "list", "data": [{"id": "stub", "owned_by": "stub", "max_model_len": 32768}]}
ENVELOPE = {"id": "chatcmpl-0123456789abcdef0123456789abcdef", "created": 1, "model": "stub"}


def whole(status: str, page: object) -> bytes:
    body = json.dumps(page).encode()
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


def framed(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def chunk(**fields: object) -> bytes:
    page = ENVELOPE | {"object": "chat.completion.chunk"} | fields
    return framed(json.dumps(page, separators=(",", ":")))


def choice(finish_reason: str | None, **fields: object) -> list[object]:
    return [{"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}]


async def answer_chat(request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
    prompt, output = request["messages"][0]["content"].count(" ") + 8, request["max_tokens"]
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    if not request["stream"]:
        choices = choice("length", message={"role": "assistant", "content": " word" * output})
        page = {"object": "chat.completion", "choices": choices, "usage": usage}
        writer.write(whole("200 OK", ENVELOPE | page))
        return
    writer.write(
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    )
    token = chunk(choices=choice(None, delta={"content": " word"}))
    for _ in range(output):
        writer.write(token)
        await asyncio.sleep(CHUNK_GAP_S)
    ending = chunk(choices=choice("length", delta={}))
    if request.get("stream_options", {}).get("include_usage"):
        ending += chunk(choices=[], usage=usage)
    writer.write(ending + framed("[DONE]") + b"0\r\n\r\n")


async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
            body = await reader.readexactly(int(length[1]) if length else 0)
            if head.startswith(b"POST /v1/chat/completions "):
                await answer_chat(json.loads(body), writer)
            elif head.startswith(b"GET /v1/models "):
                writer.write(whole("200 OK", MODELS))
            else:
                writer.write(whole("404 Not Found", {}))


async def serve(port: int) -> None:
    server = await asyncio.start_server(serve_connection, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
