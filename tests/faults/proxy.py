"""Stands between a job and MinIO, to strike at a chosen moment of a commit and to spoil replies."""

import http.client
import re
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PHASES = ("before", "during", "after")


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_address[1]}"
        self._lock = threading.Lock()
        self.arm(None, None)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def arm(self, phase, strike, *, landed=False):
        """Call `strike` once, holding up the request that marks the phase. With `landed`, MinIO gets that first.

        Before: a shard is being written. During: the marker that commits it is. After: the next write is.
        """
        self._strike, self._due, self.landed = strike, PHASES.index(phase) + 2 if phase else -1, landed
        self._seen, self.struck = 0, threading.Event()
        self.errors, self.delays, self.full = 0, 0, False

    def due(self, method, path):
        """The first marker only registers rows; the count goes on with a shard, a marker, and any write."""
        with self._lock:
            awaited = ("/commits/", r"/(mean|last)/c/", "/commits/", "/")[min(self._seen, 3)]
            if method != "PUT" or path.endswith("lease.json") or not re.search(awaited, path):
                return False
            self._seen += 1
            return self._seen == self._due

    def strike(self):
        try:
            self._strike()
        finally:
            self.struck.set()

    def handle_error(self, request, client_address):
        """Killed jobs leave broken connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        due = proxy.due(self.command, self.path)
        if due and not proxy.landed:
            proxy.strike()
        if proxy.full and self.command == "PUT":
            return self.refuse(507, "XMinioStorageFull")
        if proxy.errors > 0:
            proxy.errors -= 1
            return self.refuse(*((503, "SlowDown"), (500, "InternalError"))[proxy.errors % 2])
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            data = reply.read()
        if due and proxy.landed:
            proxy.strike()
            if proxy.errors:  # the write has happened, but the job is told that it has not
                return self.refuse(500, "InternalError")
        if proxy.delays > 0:
            proxy.delays -= 1
            time.sleep(0.5)
        headers = {name.lower(): value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
        self.answer(reply.status, {"content-length": str(len(data))} | headers, data)

    def refuse(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.answer(status, {"content-length": str(len(body))}, b"" if self.command == "HEAD" else body)

    def answer(self, status, headers, data):
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass
