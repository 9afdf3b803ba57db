"""Puts a server far away."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator


async def _pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 20):
            loop.call_later(delay, sink.write, data)
    loop.call_later(delay, sink.close)


@contextlib.contextmanager
def delaying_relay(port: int, seconds: float) -> Iterator[int]:
    """Gives a loopback port that leads to `port`, with that much added to each round trip."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            answers, questions = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(_pass_on(reader, questions, 0), _pass_on(answers, writer, seconds))

    with asyncio.Runner() as runner:
        server = runner.run(asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024))
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()
