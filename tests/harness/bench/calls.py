"""Single requests, for what the load generator does not send."""

from harness.bench.load import Server
from harness.web import page


def chat(server: Server, turns: list[str]) -> None:
    """The last turn is the user's. Its script (benches/load/src/script.rs) asks for one token."""
    roles = ("assistant", "user") if len(turns) % 2 == 0 else ("user", "assistant")
    messages = [{"role": roles[nth % 2], "content": text} for nth, text in enumerate(turns)]
    prompt_tokens = sum(map(len, turns)) * 2 // 9
    messages[-1]["content"] += f" [script {prompt_tokens} 1 1 0]"
    body = {"model": "stub", "stream": False, "messages": messages}
    reply = page(f"{server.url}/v1/chat/completions", body, "key-0")
    if reply.count(" word") != 1:
        raise RuntimeError(f"a bad reply, ending {reply[-300:]!r}")


def split(text: str, parts: int) -> list[str]:
    size = len(text) // parts
    return [text[nth * size : (nth + 1) * size] for nth in range(parts)]
