"""Lets one implementation serve the blocking client and the asyncio one.

An operation is a generator that yields each future that it waits for, and is sent the result. A driver does the waiting.
An exception, such as a cancellation, is thrown into the generator, so that it can clean up.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from ._connection import new_future

T = TypeVar("T")
Steps = Generator[Future[Any] | Awaitable[Any], Any, T]


def run_blocking(steps: Steps[T]) -> T:
    with contextlib.closing(steps):
        try:
            step = next(steps)
            while True:
                try:
                    if not isinstance(step, Future):
                        raise TypeError("a callback that must be awaited needs AsyncSandbox")
                    value = step.result()
                except BaseException as error:  # noqa: BLE001 - the operation raises it again
                    step = steps.throw(error)
                else:
                    step = steps.send(value)
        except StopIteration as stop:
            result: T = stop.value
            return result


async def run_async(steps: Steps[T]) -> T:
    with contextlib.closing(steps):
        try:
            step = next(steps)
            while True:
                try:
                    value = await (asyncio.wrap_future(step) if isinstance(step, Future) else step)
                except BaseException as error:  # noqa: BLE001 - the operation raises it again
                    step = steps.throw(error)
                else:
                    step = steps.send(value)
        except StopIteration as stop:
            result: T = stop.value
            return result


def wait_for(future: Future[T]) -> Steps[T]:
    result: T = yield future
    return result


def call_back(callback: Callable[[T], object], value: T) -> Steps[None]:
    """Calls a user's function, and awaits its result if it is asynchronous."""
    if inspect.isawaitable(result := callback(value)):
        yield result


def in_thread(work: Callable[[], T]) -> Steps[T]:
    """Runs blocking work, so that it does not hold up an event loop."""
    future: Future[T] = new_future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - the waiting thread raises it again
            future.set_exception(error)

    threading.Thread(target=run, name="vmtool", daemon=True).start()
    return wait_for(future)


def first_of(*futures: Future[Any]) -> Future[None]:
    """Returns a future that is completed when any of ``futures`` is."""
    first: Future[None] = new_future()

    def complete(_: Future[Any]) -> None:
        with contextlib.suppress(InvalidStateError):
            first.set_result(None)

    for future in futures:
        future.add_done_callback(complete)
    return first
