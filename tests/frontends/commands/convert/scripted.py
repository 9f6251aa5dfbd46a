"""A chat server on the loopback whose replies a test dictates."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _start(self, status, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()

    def _json(self, body, status=200):
        self._start(status)
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self._json({"data": [{"id": self.server.model, "max_model_len": 8192}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_chat = self.path.endswith("/chat/completions")
        if not is_chat and not self.server.has_completions:
            return self._json({"error": {"message": "no such route"}}, 404)
        if not body.get("stream"):
            num_tags = str(body).count("<doctag>")
            is_special = self.server.parses_tokens_in_chats or not is_chat
            tokens_per_tag = 1 if self.server.writes_doctags and is_special else 4
            num_tokens = 9 + tokens_per_tag * num_tags
            tokens_per_box_tag = 1 if self.server.writes_boxes and is_special else 4
            num_tokens += tokens_per_box_tag * str(body).count("<|grounding|>")
            return self._json({"usage": {"prompt_tokens": num_tokens}})
        self.server.requests.append(body)
        reply = self.server.replies.pop(0) if self.server.replies else ""
        if isinstance(reply, int):
            return self._json({"error": {"message": "not now"}}, reply)
        self._start(200, "text/event-stream")
        choices = [{"delta": {"content": reply[i : i + 16]}} for i in range(0, len(reply), 16)]
        with suppress(ConnectionError):
            for choice in [*choices, {"delta": {}, "finish_reason": "stop"}]:
                self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        return None


@contextmanager
def scripted_server():
    """Each of the server's `replies` is a text or an error's status. `requests` has the bodies."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.model = "scripted"
        server.writes_doctags = True
        server.writes_boxes = False
        server.has_completions = True
        server.parses_tokens_in_chats = False  # Foveal does not, and vLLM does.
        server.replies = []
        server.requests = []
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
