"""A port forwarder on loopback, whose connections can be cut, or made to fall silent."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, port):
        self._port, self._listener, self._sockets = port, socket.create_server(("127.0.0.1", 0)), set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._passing = threading.Event()
        self._passing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """How many connections there were."""
        return sum(map(_hang_up, list(self._sockets))) // 2

    def partition(self):
        """Drops every byte from now on, and tells neither end, even when the other hangs up."""
        self._passing.clear()

    def heal(self):
        """Ends a partition, and the connections that have lost bytes to it."""
        self.cut()
        self._passing.set()

    def close(self):
        _hang_up(self._listener)
        self._listener.close()
        self.heal()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._forward, args=[self._listener.accept()[0]], daemon=True).start()

    def _forward(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            self._sockets.update((near, far))
            (back := threading.Thread(target=self._pump, args=(far, near), daemon=True)).start()
            self._pump(near, far)
            back.join()
            self._sockets.difference_update((near, far))

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if self._passing.is_set():
                    sink.sendall(data)
        self._passing.wait()
        _hang_up(sink)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    return 1
