"""Open-loop chat requests at a fixed rate, each on a new connection."""

import asyncio
import contextlib
import json
import random
from dataclasses import dataclass

from rig.processes import HOST

REPLY_TIMEOUT_S = 30
KEYS = [f"key-{number}" for number in range(10_000)]
# Each is one token in the usual vocabularies. With its space it averages about 4.5 bytes.
WORDS = """the of and to in is that for it with as was on be by at this have from or had not but
what all were when we there can an your which their said if do will each about how up out them then
she many some so these would other into has more her two like him see time could no make than first
been its who now people my made over did down only way find use may water long little very"""


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    output_tokens: int
    stream: bool
    per_second: int

    def requests(self, seconds: float, rng: random.Random) -> list[bytes]:
        """Every word is drawn afresh, so no two prompts share a prefix or any long stretch."""
        return [self.request(rng) for _ in range(round(seconds * self.per_second))]

    def request(self, rng: random.Random) -> bytes:
        text = " ".join(rng.choices(WORDS.split(), k=self.prompt_tokens))
        options = {"model": "stub", "max_tokens": self.output_tokens, "stream": self.stream}
        body = json.dumps(options | {"messages": [{"role": "user", "content": text}]})
        return (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: {HOST}\r\nconnection: close\r\n"
            f"authorization: Bearer {rng.choice(KEYS)}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        ).encode()

    def send(self, port: int, requests: list[bytes]) -> None:
        """Raises unless every reply is a whole success."""
        asyncio.run(self.send_on_schedule(port, requests))

    async def send_on_schedule(self, port: int, requests: list[bytes]) -> None:
        clock = asyncio.get_running_loop().time
        start = clock()
        async with asyncio.TaskGroup() as exchanges:
            for index, request in enumerate(requests):
                await asyncio.sleep(start + index / self.per_second - clock())
                exchanges.create_task(self.exchange(port, request))

    async def exchange(self, port: int, request: bytes) -> None:
        async with asyncio.timeout(REPLY_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(HOST, port)
            with contextlib.closing(writer):
                writer.write(request)
                reply = await reader.read()
        if not reply.startswith(b"HTTP/1.1 200") or reply.count(b" word") != self.output_tokens:
            raise RuntimeError(f"a bad reply: {reply[:400]!r}")
