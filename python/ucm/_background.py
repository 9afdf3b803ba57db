"""Work that neither a request nor the process's exit waits for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def _resolve(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def _running() -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's threads, this one is not joined when the interpreter exits."""
    future: Future[T] = _running()
    threading.Thread(target=_resolve, args=(future, work), name="ucm-work", daemon=True).start()
    return future


def after(first: Future[T], work: Callable[[], U]) -> Future[U]:
    """It is done on return if `first` was."""
    future: Future[U] = _running()
    first.add_done_callback(lambda _: _resolve(future, work))
    return future
