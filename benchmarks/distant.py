"""A relay that makes a server on loopback seem as far away as S3.

Each connection gets a tenth of the rate that S3 gives one, so that two cores can fill many of them.
"""

import collections
import contextlib
import fcntl
import multiprocessing
import os
import select
import socket
import threading
import time

ROUND_TRIP_SECS, BYTES_A_SEC = 0.05, 8.5e6
_PIECE_BYTES, _PIPE_BYTES = 256 << 10, 1 << 20


@contextlib.contextmanager
def relayed(url):
    """Gives the URL that reaches the same server by way of a relay, which is a process of its own."""
    origin, _, port = url.rpartition(":")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        relay = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, int(port)))
        relay.start()
        try:
            yield f"{origin}:{listener.getsockname()[1]}"
        finally:
            relay.kill()
            relay.join()


def _serve(listener, port):
    while True:
        threading.Thread(target=_join, args=(listener.accept()[0], port), daemon=True).start()


def _join(near, port):
    time.sleep(ROUND_TRIP_SECS)  # TCP's handshake
    with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_carry, args=(far, near), daemon=True)
        back.start()
        _carry(near, far)
        back.join()


def _carry(source, target):
    """The bytes on their way wait in a pipe, so that the relay never copies them."""
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    poll = select.poll()
    poll.register(source, select.POLLIN)
    pieces, free_at, is_open = collections.deque(), 0.0, True
    with contextlib.suppress(OSError):
        while is_open or pieces:
            now = time.monotonic()
            if pieces and pieces[0][0] <= now:
                size = pieces.popleft()[1]
                while size:
                    size -= os.splice(out, target.fileno(), size)
            elif not is_open or free_at - now > ROUND_TRIP_SECS:
                time.sleep(pieces[0][0] - now)
            elif poll.poll((pieces[0][0] - now) * 1000 if pieces else None):
                try:
                    is_open = size = os.splice(
                        source.fileno(), into, _PIECE_BYTES, flags=os.SPLICE_F_NONBLOCK
                    )
                except BlockingIOError:  # the pipe is full
                    time.sleep(0.005)
                    continue
                free_at = max(free_at, time.monotonic()) + size / BYTES_A_SEC
                pieces.append((free_at + ROUND_TRIP_SECS / 2, size))
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    os.close(out)
    os.close(into)
