"""A request on a bare socket, so that a test decides when each byte goes and when to hang up."""

import json
import socket

import h2.connection
import h2.events

PATH = "/v1/chat/completions"


def body(content="Hi", **fields):
    request = {"messages": [{"role": "user", "content": content}], "ignore_eos": True}
    return {**request, "max_tokens": 8, "temperature": 0, **fields}


class Http1:
    def __init__(self, server, data, path=PATH):
        self.data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.start(path, {"content-length": str(len(self.data)), **server.headers})

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.socket.close()

    def start(self, path, headers):
        lines = [f"POST {path} HTTP/1.1", "host: test", *(f"{k}: {v}" for k, v in headers.items())]
        self.socket.sendall("\r\n".join([*lines, "", ""]).encode())

    def upload(self, count=None):
        chunk, self.data = self.data[:count], self.data[count or len(self.data) :]
        self.send(chunk)
        return self

    def send(self, chunk):
        self.socket.sendall(chunk)

    def status(self):
        return int(self.socket.recv(12, socket.MSG_WAITALL)[9:])

    def hang_up(self):
        self.socket.close()


class Http2(Http1):
    def start(self, path, headers):
        self.h2, self.events = h2.connection.H2Connection(), []
        self.h2.initiate_connection()
        pseudo = {":method": "POST", ":path": path, ":scheme": "http", ":authority": "test"}
        self.h2.send_headers(1, list((pseudo | headers).items()))
        self.flush()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def wait_for(self, kind):
        while not (found := [event for event in self.events if isinstance(event, kind)]):
            self.read()
        return found[0]

    def read(self):
        data = self.socket.recv(65536)
        assert data, "the server closed the connection"
        self.events += self.h2.receive_data(data)
        self.flush()

    def send(self, chunk):
        while chunk:
            while not (size := min(self.h2.local_flow_control_window(1), 16384)):
                self.read()
            self.h2.send_data(1, chunk[:size])
            chunk = chunk[size:]
            self.flush()
        if not self.data:
            self.h2.end_stream(1)
            self.flush()

    def status(self):
        return int(dict(self.wait_for(h2.events.ResponseReceived).headers)[b":status"])


class Http2Reset(Http2):
    """Cancels its stream, and keeps the connection."""

    def hang_up(self):
        self.h2.reset_stream(1)
        self.flush()
