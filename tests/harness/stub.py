"""A backend whose streams run until the test lets them end, and which counts them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Stub(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        super().__init__((host, port), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.lock = threading.Lock()
        self.running = self.peak = 0
        self.seen = []
        self.hosts = set()
        self.hold_s = 0.0
        self.fails = False
        self.open = threading.Event()
        self.open.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.open.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Gateways are killed on purpose."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, body: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        found = self.path == "/v1/models"
        self.answer(200 if found else 404, json.dumps({"data": [{"id": "m"}]} if found else {}))

    def do_POST(self) -> None:
        stub, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/v1/responses":
            stub.seen.append(body["input"])
            reply = {"id": f"resp_{body['input']}", "status": "completed", "output": []}
            self.answer(200, json.dumps(reply))
            return
        if stub.fails:
            self.answer(502, "{}")
            return
        with stub.lock:
            stub.seen.append(body["messages"][-1]["content"])
            stub.hosts.add(self.headers["host"])
            stub.running += 1
            stub.peak = max(stub.peak, stub.running)
        try:
            self.answer(
                200, event({"choices": [{"delta": {"content": "Hi"}}]}), "text/event-stream"
            )
            threading.Event().wait(stub.hold_s)
            stub.open.wait(90)
        finally:
            with stub.lock:
                stub.running -= 1
        usage = {"prompt_tokens": 10, "completion_tokens": 10}
        last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
        self.wfile.write(f"{event(last)}data: [DONE]\n\n".encode())


def event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"
