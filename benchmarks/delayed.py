"""A link on loopback that delays what it carries."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

_HOST = "127.0.0.1"


@contextmanager
def delayed(address: str, round_trip_seconds: float) -> Iterator[str]:
    """Yields an address that leads to `address`, half a round trip away.

    It uses threads, since an event loop's timers are only good to a millisecond.
    """
    host, _, port = address.rpartition(":")

    class Link(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((host, int(port))) as far:
                back = far, self.request, round_trip_seconds / 2
                threading.Thread(target=_carry, args=back, daemon=True).start()
                _carry(self.request, far, round_trip_seconds / 2)

    with socketserver.ThreadingTCPServer((_HOST, 0), Link) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{_HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    def deliver(data: bytes, due: float) -> None:
        time.sleep(max(due - time.perf_counter(), 0))
        sink.sendall(data)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with ThreadPoolExecutor(1) as in_order, suppress(OSError):
        while data := source.recv(1 << 16):
            in_order.submit(deliver, data, time.perf_counter() + seconds)
