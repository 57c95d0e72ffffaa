"""A TCP relay on loopback that counts bytes, and can be slow, cut or silent."""

import queue
import socket
import threading
import time
from contextlib import suppress

from splitaudit.provision.inventory import free_addresses

QUEUE_SECONDS = 0.2  # that a shaped link buffers, as a router would, before TCP must wait


def _endpoint(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


def _spawn(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


class Relay:
    def __init__(self, target):
        self._target, [self.address] = target, free_addresses(1)
        self.bytes_per_second, self.delay = None, 0.0  # each way
        self.sent = 0  # towards the target
        self._flowing, self._refusing, self._open = threading.Event(), False, set()
        self._flowing.set()
        self._listener = socket.create_server(_endpoint(self.address))
        _spawn(self._accept)

    def cut(self):
        self._refusing = True
        for each in list(self._open):
            self._drop(each)

    def go_silent(self):
        self._flowing.clear()

    def restore(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self._flowing.set()
        self.cut()
        self._drop(self._listener)

    def _drop(self, *sockets):
        for each in sockets:
            self._open.discard(each)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(_endpoint(self._target)) as far:
            self._open |= {near, far}
            if self._refusing:
                return self._drop(near, far)
            back = threading.Thread(target=self._carry, args=(far, near, False), daemon=True)
            back.start()
            self._carry(near, far, True)
            back.join()
        return None

    def _carry(self, source, sink, counted):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        on_the_way, free_at = queue.SimpleQueue(), 0.0
        delivery = threading.Thread(target=self._deliver, args=(on_the_way, source, sink), daemon=True)
        delivery.start()
        with suppress(OSError):
            while chunk := source.recv(16384 if self.bytes_per_second else 1 << 20):
                self._flowing.wait()
                self.sent += len(chunk) * counted
                free_at = max(free_at, time.monotonic()) + len(chunk) / (
                    self.bytes_per_second or float("inf")
                )
                on_the_way.put((free_at + self.delay, chunk))
                time.sleep(max(0, free_at - time.monotonic() - QUEUE_SECONDS))
        on_the_way.put(None)
        delivery.join()

    def _deliver(self, on_the_way, source, sink):
        with suppress(OSError):
            for due, chunk in iter(on_the_way.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(chunk)
        self._flowing.wait()
        self._drop(source, sink)


def reroute(config, address):
    """Makes the node.toml or site.toml at `config` reach `address` through a new relay."""
    relay = Relay(address)
    config.write_text(config.read_text().replace(f'"{address}"', f'"{relay.address}"'))
    return relay
