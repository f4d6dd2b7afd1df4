"""A TCP relay in front of a server, to stage an outage or add delay without touching the server."""

import socket
import socketserver
import threading
import time
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    """`state` is "up"; "silent", which holds all bytes back; or "reset", which drops each connection that is used."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, target, delay=0):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.target, self.delay, self.state, self._changed = target, delay, "up", threading.Condition()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def become(self, state):
        with self._changed:
            self.state = state
            self._changed.notify_all()

    def finish_request(self, near, _):
        with socket.create_connection(self.target) as far:
            threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
            self._copy(near, far)

    def _copy(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                with self._changed:
                    self._changed.wait_for(lambda: self.state != "silent")
                if self.state == "reset":
                    break
                if self.delay and data.startswith(b"HTTP/1.1 ") and not data.startswith(b"HTTP/1.1 100"):
                    time.sleep(self.delay)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
