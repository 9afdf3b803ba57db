"""A TCP relay that adds latency, and may limit the bandwidth of its answers."""

import asyncio
import contextlib
import math
import socket
import subprocess
import sys
from collections.abc import Iterator


class _Link:
    """One direction of all connections."""

    def __init__(self, delay: float = 0, bytes_per_second: float = math.inf) -> None:
        self._delay, self._rate, self._busy_until = delay, bytes_per_second, 0.0

    async def pass_on(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 20):
                self._busy_until = max(self._busy_until, loop.time()) + len(data) / self._rate
                loop.call_at(self._busy_until + self._delay, sink.write, data)
        loop.call_at(max(self._busy_until, loop.time()) + self._delay, sink.close)


async def _relay(listener: socket.socket, port: int, back: _Link) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            answers, questions = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(_Link().pass_on(reader, questions), back.pass_on(answers, writer))

    server = await asyncio.start_server(serve, sock=listener, backlog=1024)
    await asyncio.to_thread(sys.stdin.read)
    server.close()


@contextlib.contextmanager
def delaying_relay(port: int, seconds: float, bytes_per_second: float = math.inf) -> Iterator[int]:
    """Gives a loopback port that leads to `port`, with that much added to each round trip.
    It is a process of its own, since a client may keep the GIL while it waits."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [
            sys.executable,
            "-I",
            __file__,
            *map(str, (listener.fileno(), port, seconds, bytes_per_second)),
        ]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        ) as child:
            try:
                yield listener.getsockname()[1]
            finally:
                child.kill()


if __name__ == "__main__":
    _listener, _port, *_link = sys.argv[1:]
    _socket = socket.socket(fileno=int(_listener))
    asyncio.run(_relay(_socket, int(_port), _Link(*map(float, _link))))
