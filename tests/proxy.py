"""A TCP relay on loopback, like an SSH tunnel, which can break in several ways."""

import contextlib
import math
import socket
import struct
import threading


class Proxy:
    def __init__(self, target_port):
        self._target, self.port = target_port, 0
        self._pairs, self._dead = [], set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._listener = None
        self.connections = self.carried_back = 0
        self.stall_after = math.inf  # so many bytes have come back from the target
        self.edit = lambda data, is_back: data  # what passes, for what has come
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._flowing.set()

    @property
    def is_listening(self):
        return self._listener.fileno() >= 0

    @property
    def is_stalled(self):
        return not self._flowing.is_set()

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def stop(self):
        """Closes all connections, and refuses new ones until `start`."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def reset(self):
        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            self._dead.add(pair)
            for end in pair:
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    end.shutdown(socket.SHUT_RD)  # wakes its thread, and tells the peer nothing
                end.close()

    def stall(self):
        """Nothing passes until `resume`, and nothing is lost."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def swallow(self):
        """The connections so far lose all from now on, and nobody is told. New ones work."""
        self._dead.update(self._pairs)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                inner, _ = listener.accept()
                try:
                    outer = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    inner.close()
                    continue
                for end in (pair := (inner, outer)):  # before `reset` can close them
                    end.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
                self._pairs.append(pair)
                self.connections += 1
                for source, sink in (pair, pair[::-1]):
                    threading.Thread(
                        target=self._carry, args=[pair, source, sink], daemon=True
                    ).start()

    def _carry(self, pair, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.carried_back += len(data) * (source is pair[1])
                if self.carried_back > self.stall_after:
                    self.stall_after = math.inf
                    self.stall()
                self._flowing.wait()
                if pair not in self._dead:
                    sink.sendall(self.edit(data, source is pair[1]))
        self._flowing.wait()
        if pair not in self._dead:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
