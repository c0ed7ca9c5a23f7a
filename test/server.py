"""A mock of an OpenAI-compatible server, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(*texts, finish="stop", **fields):
    choices = [
        {"index": i, "finish_reason": finish, "message": {"role": "assistant", "content": text}}
        for i, text in enumerate(texts)
    ]
    for choice in choices:
        choice["message"] |= fields
    return 200, {"model": "mock", "choices": choices, "usage": {"total_tokens": 100}}, {}


def refusal(status, message, **headers):
    return status, {"error": {"message": message}}, {"retry-after-ms": "1"} | headers


def numbered(body, number):
    return completion(*(f"{number}{'abcdefgh'[i]}." for i in range(body.get("n", 1))))


@contextmanager
def serving(answer=numbered):
    """``answer`` gets a request's body and its number, and gives a status, a body and headers."""
    seen, lock = SimpleNamespace(bodies=[], keys=[], answer=answer, models=[]), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with lock:
                number = len(seen.bodies)
                seen.bodies.append(body)
                seen.keys.append(self.headers["authorization"])
            self.send(*seen.answer(body, number))

        def do_GET(self):
            self.send(200, {"data": seen.models}, {})

        def send(self, status, reply, headers):
            data = json.dumps(reply).encode()
            self.send_response(status)
            headers = {"content-type": "application/json", "content-length": len(data)} | headers
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()
