"""A master or an agent that records calls, and says only what a test tells it to."""

import json
import queue
import socket
import socketserver
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from orlop.mesos.recordio import frame
from tests.support import until


def event(kind, **fields):
    return {"type": kind, kind.lower(): fields}


def named(value):
    return {"value": value}


class Recorder(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, host="127.0.0.1", version="1.11.0"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Handler)
        self.port = self.server_address[1]
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.version = version
        self.calls, self.headers, self.times = [], [], []
        self.streams = []  # For each subscription, a queue of bytes to send. None ends it.
        self.open_streams = 0
        # By type of call, answers to give before the usual one: a status and headers, or None to hang up.
        self.answers = {}
        self.greeting = event("SUBSCRIBED", framework_id=named("F"), heartbeat_interval_seconds=15)
        self.is_closed = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self.shutdown()
            self.server_close()
            for stream in self.streams:
                stream.put(None)

    def send(self, *items):
        """Events, raw bytes, or None, on the latest stream."""
        for item in items:
            self.streams[-1].put(frame(json.dumps(item).encode()) if isinstance(item, dict) else item)

    def of_type(self, kind):
        return [call for call in self.calls if call["type"] == kind]

    def wait_for(self, kind, count=1):
        return until(lambda: self.of_type(kind)[count - 1 :], f"{kind} number {count}")[0]

    def types(self):
        return [call["type"] for call in self.calls]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self._answer(200, {}, json.dumps({"version": self.server.version}).encode())

    def do_POST(self):
        server = self.server
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        scripted = server.answers.get(call["type"])
        stream = queue.SimpleQueue() if call["type"] == "SUBSCRIBE" and not scripted else None
        answer = scripted.pop(0) if scripted else (202, {})
        if stream:
            server.streams.append(stream)
            server.send(*filter(None, [server.greeting]))
        server.headers.append(self.headers)
        server.times.append(time.monotonic())
        server.calls.append(call)
        if stream:
            self._stream(stream)
        elif answer is None or server.is_closed:
            self.close_connection = True
        else:
            self._answer(*answer, b"" if answer[0] == 202 else b"it was refused")

    def _answer(self, status, headers, body):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, stream):
        self.close_connection = True
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Mesos-Stream-Id", f"stream-{len(self.server.streams)}")
        self.end_headers()
        self.server.open_streams += 1
        threading.Thread(target=self._await_hangup, args=(stream,), daemon=True).start()
        try:
            while (data := stream.get()) is not None:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")
        finally:
            self.server.open_streams -= 1

    def _await_hangup(self, stream):
        with suppress(OSError):
            self.connection.recv(1)
        stream.put(None)


class Listener:
    """Takes any callback, and notes its name and arguments. `deeds` are then done, by callback."""

    def __init__(self, **deeds):
        self.heard = []
        self._deeds = deeds

    def __getattr__(self, name):
        def callback(driver, *arguments):
            self.heard.append((name, *arguments))
            if name in self._deeds:
                self._deeds[name](driver, *arguments)

        return callback

    def names(self):
        return [name for name, *_ in self.heard]

    def wait_for(self, name, count=1):
        found = until(
            lambda: [each for each in self.heard if each[0] == name][count - 1 :], f"{name} {count}"
        )
        return found[0][1:]
