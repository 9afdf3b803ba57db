"""A TCP relay that adds latency."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator


async def _pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 20):
            loop.call_later(delay, sink.write, data)
    loop.call_later(delay, sink.close)


async def _relay(listener: socket.socket, port: int, seconds: float) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            answers, questions = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(_pass_on(reader, questions, 0), _pass_on(answers, writer, seconds))

    server = await asyncio.start_server(serve, sock=listener, backlog=1024)
    await asyncio.to_thread(sys.stdin.read)
    server.close()


@contextlib.contextmanager
def delaying_relay(port: int, seconds: float) -> Iterator[int]:
    """Gives a loopback port that leads to `port`, with that much added to each round trip.
    It is a process of its own, since a client may keep the GIL while it waits."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-I", __file__, *map(str, (listener.fileno(), port, seconds))]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        ) as child:
            try:
                yield listener.getsockname()[1]
            finally:
                child.kill()


if __name__ == "__main__":
    _listener, _port, _seconds = sys.argv[1:]
    asyncio.run(_relay(socket.socket(fileno=int(_listener)), int(_port), float(_seconds)))
