"""Bytes that break the rules of HTTP/2, HTTP/1.1, h2c upgrades and WebSocket handshakes."""

import struct

import hpack

from tests.frontends.wire import PATH

DATA, HEADERS, PRIORITY, RESET, SETTINGS, PUSH, PING, GOAWAY, WINDOW, CONTINUATION = range(10)
END_STREAM, END_HEADERS = 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
METHODS = [b"GET", b"POST", b"HEAD", b"OPTIONS", b"CONNECT", b"PRI", b"\xff"]
PATHS = [b"/live", b"/live/", b"/", PATH.encode(), b"*", b"/\xff", b"/%ff?\xfe", b"//[", b"x"]
NAMES = [
    *(b"host", b"origin", b"content-length", b"content-type", b"transfer-encoding", b"expect"),
    *(b"te", b"connection", b"upgrade", b"http2-settings", b"x-request-id", b"user-agent"),
    *(b"sec-websocket-key", b"sec-websocket-version", b"sec-websocket-protocol", b"cookie"),
    *(b"sec-websocket-extensions", b"x-api-key", b":protocol", b":status", b"\xff"),
]
VALUES = [b"", b"\xff\xfe", b"-1", b"5", b"9" * 5000, b"[", b"chunked", b"100-continue", b"Gecko"]
WEBSOCKET = [(b"sec-websocket-version", b"13"), (b"sec-websocket-key", b"a2V5")]
UPGRADES = {
    "none": [],
    "h2c": [(b"connection", b"upgrade"), (b"upgrade", b"h2c")],
    "websocket": [(b"connection", b"upgrade"), (b"upgrade", b"websocket"), *WEBSOCKET],
}


def frame(kind, stream, payload=b"", flags=0):
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload


def request2(stream, method=b"GET", path=b"/live", more=(), flags=END_STREAM):
    fields = [(b":method", method), (b":scheme", b"http"), (b":authority", b"a"), (b":path", path)]
    return headers2(stream, [*fields, *more], flags)


def headers2(stream, fields, flags=0):
    block = hpack.Encoder().encode([(name, value, True) for name, value in fields], huffman=False)
    return frame(HEADERS, stream, block, flags | END_HEADERS)


def priority(stream, parent):
    return frame(PRIORITY, stream, struct.pack("!IB", parent, 1))


def request1(method=b"GET", path=b"/live", more=()):
    fields = dict([(b"host", b"a"), *more])
    lines = [b"%s %s HTTP/1.1" % (method, path), *map(b": ".join, fields.items())]
    return b"\r\n".join([*lines, b"", b""])


GREETING = PREFACE + frame(SETTINGS, 0)
FATAL = [  # each makes hypercorn, or a library below it, raise an error
    GREETING + request2(1, path=b"/\xff"),
    GREETING + request2(1, method=b"\xff"),
    GREETING + headers2(1, [(b":method", b"CONNECT"), (b":authority", b"a")]),
    GREETING + request2(1, b"POST", flags=0) + request2(3, path=b"/\xff") + request2(5),
    GREETING + b"".join(priority(stream, 0) for stream in range(1, 2100, 2)),
    request1(more=[*UPGRADES["h2c"], (b"http2-settings", b"A")]),
    request1(more=[*UPGRADES["h2c"], (b"http2-settings", b"AAAA")]),
    request1(more=[*UPGRADES["websocket"], (b"sec-websocket-protocol", b"\xff")]),
]
AWKWARD = [  # each can leave the task that reads waiting for another task
    request1(b"CONNECT", more=UPGRADES["h2c"]),
    request1(more=UPGRADES["websocket"]) + b"early",
    request1(path=b"/") * 20,
]


def _odd_fields(random):
    return [(random.choice(NAMES), random.choice(VALUES)) for _ in range(random.randrange(3))]


def _odd_frame(random, stream):
    other = random.choice([0, 1, 2, 3, stream, stream + 2, 2**31 - 1])
    number = random.choice([0, 1, 2**14, 2**31 - 1, 2**32 - 1])
    method = random.choice(METHODS)
    path = random.choice(PATHS)
    ends = random.randrange(2)
    tunnel = [(b":protocol", b"websocket"), *WEBSOCKET, *_odd_fields(random)]
    frames = [
        request2(stream, flags=ends),
        request2(stream, method, path, _odd_fields(random), ends),
        request2(stream, b"CONNECT", path, tunnel, ends),
        headers2(other, _odd_fields(random), ends),
        frame(DATA, other, b"x" * random.randrange(9), ends) * random.choice([1, 30]),
        priority(other, random.choice([0, 1, 3, stream, 2**31 + 1, 2**31 + 3])),
        frame(RESET, other, number.to_bytes(4)),
        frame(WINDOW, other, number.to_bytes(4)),
        frame(SETTINGS, 0, struct.pack("!HI", random.randrange(10), number)),
        frame(GOAWAY, 0, bytes(8)),
        frame(random.randrange(12), other, random.randbytes(random.randrange(12)), number % 256),
    ]
    return random.choice(frames)


def _odd_frames(random):
    frames = [_odd_frame(random, stream) for stream in range(3, random.randrange(5, 17), 2)]
    return GREETING + request2(1, b"POST", PATH.encode(), flags=0) + b"".join(frames)


def arbitrary(random):
    """Return all that one connection sends."""
    kind = random.choice(["http2", "http2", *UPGRADES])
    if kind == "http2":
        data = _odd_frames(random)
    else:
        method = random.choice([b"GET", random.choice(METHODS)])
        data = request1(method, random.choice(PATHS), [*UPGRADES[kind], *_odd_fields(random)])
        data += random.choice([b"", random.randbytes(9), request1(), _odd_frames(random)])
    if random.random() < 0.2:
        at = random.randrange(len(data))
        data = data[:at] + random.randbytes(1) + data[at + 1 :]
    return data
