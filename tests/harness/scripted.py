"""An engine that does what its test says, and when, so that no fault depends on timing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

from harness.engine import MODEL
from harness.process import HOST, PATIENCE_S


class Scripted(ThreadingHTTPServer):
    """Serves `pages` by path, or the status that stands in place of one.

    A chat waits for its status in `statuses`, which several engines may share. It has no cache.
    """

    def __init__(self, statuses: Queue[int] | None = None) -> None:
        super().__init__((HOST, 0), Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.statuses = statuses or Queue()
        self.pages: dict[str, object] = {"/v1/models": {"data": [{"id": MODEL}]}}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Scripted

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path, 404)
        if isinstance(page, int):
            self.send_error(page)
        else:
            self.answer("application/json", json.dumps(page))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_chat = self.path == "/v1/chat/completions"
        status = self.server.statuses.get(timeout=PATIENCE_S) if is_chat else 404
        if status != 200:
            self.send_error(status)
            return
        usage = {
            "prompt_tokens": len(body["messages"][0]["content"]) // 4,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens": 1,
        }
        choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
        events = [json.dumps({"choices": [choice]}), json.dumps({"choices": [], "usage": usage})]
        self.answer("text/event-stream", "".join(f"data: {it}\n\n" for it in [*events, "[DONE]"]))

    def answer(self, content_type: str, text: str) -> None:
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass
