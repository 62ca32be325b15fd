"""One request that streams its input or its output, with flow control in both directions."""

import base64
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ._connection import Connection, new_future
from ._steps import Steps
from ._types import Data, Json, OutputChunk

#: How much output may be on its way before it has been consumed.
WINDOW = 4 << 20
PIECE_SIZE = 256 << 10


def pieces(data: Data) -> Iterator[bytes]:
    """Splits what is to be sent into pieces of a bounded size. A file is read as they are taken."""
    source = [data] if isinstance(data, str | bytes | bytearray | memoryview) else data
    if read := getattr(source, "read", None):
        source = iter(lambda: read(PIECE_SIZE) or None, None)
    for part in source:
        encoded = part.encode() if isinstance(part, str) else part
        for start in range(0, len(encoded), PIECE_SIZE):
            yield bytes(encoded[start : start + PIECE_SIZE])


class Transfer:
    """Holds a request's output until it is read.

    While it is *paced*, the VM waits for the reader. Otherwise the VM goes on, and only the latest ``backlog`` bytes wait.
    """

    def __init__(self, connection: Connection, *, backlog: int | None = None) -> None:
        self.connection = connection
        self.id = connection.new_id()
        #: Called with each chunk as it arrives, on the connection's thread.
        self.on_arrival: Callable[[OutputChunk], None] | None = None
        #: The response that ends the output.
        self.response: Future[Any] = new_future()
        self._backlog = backlog
        self._lock = threading.Lock()
        # Each chunk comes with whether it has yet to be acknowledged.
        self._unread: deque[tuple[OutputChunk, bool]] = deque()
        self._unread_size = 0
        self._unacknowledged = 0
        self._readable: Future[None] | None = None
        self._has_ended = False

    def begin(self, method: str, params: Json) -> Future[Any]:
        """Sends the request, and returns its response."""
        self.connection.listen(self.id, self._receive)
        try:
            return self.connection.request(method, params, self.id)
        except BaseException:
            self.connection.stop_listening(self.id)
            raise

    def end_with(self, response: Future[Any]) -> None:
        """Says which response ends the output."""
        self.response = response
        response.add_done_callback(self._end)

    def pace(self) -> None:
        """Makes the VM wait for the reader from now on."""
        self._backlog = None

    def is_paced(self) -> bool:
        return self._backlog is None

    def cancel(self) -> None:
        """Aborts the request, unless it has ended."""
        if not self.response.done():
            self.connection.notify("cancel", {"id": self.id})

    def control(self, method: str, **params: object) -> Future[bool]:
        """Calls a method that acts on this request. Its result is whether the request still ran."""
        return self.connection.request(method, {"id": self.id, **params})

    def send_piece(self, piece: bytes | None) -> Future[bool]:
        """Sends a piece of input, or ends the input for ``None``."""
        return (
            self.control("input", end=True)
            if piece is None
            else self.control("input", data=base64.b64encode(piece).decode())
        )

    def send(self, data: Data) -> Steps[bool]:
        """Sends input, and returns whether its reader still takes any."""
        previous = None
        for piece in pieces(data):
            # The next piece is on its way while the last is being taken.
            sent = self.send_piece(piece)
            if previous is not None and not (yield previous):
                return False
            previous = sent
        return previous is None or bool((yield previous))

    def readable(self) -> Future[None]:
        """Returns a future that is completed when ``read`` would not wait."""
        with self._lock:
            future = self._readable = self._readable or new_future()
            is_ready = bool(self._unread) or self._has_ended
        if is_ready:
            self._wake()
        return future

    def read(self) -> Steps[OutputChunk | None]:
        """Returns the next chunk, or ``None`` at the end."""
        while True:
            with self._lock:
                if self._unread:
                    chunk, needs_acknowledgement = self._unread.popleft()
                    self._unread_size -= len(chunk.data)
                    if needs_acknowledgement:
                        self._acknowledge(chunk)
                    return chunk
                if self._has_ended:
                    return None
            yield self.readable()

    def _receive(self, chunk: OutputChunk) -> None:
        if self.on_arrival:
            self.on_arrival(chunk)
        with self._lock:
            backlog = self._backlog
            self._unread.append((chunk, backlog is None))
            self._unread_size += len(chunk.data)
            if backlog is not None:
                self._acknowledge(chunk)
                while self._unread_size > backlog:
                    self._unread_size -= len(self._unread.popleft()[0].data)
        self._wake()

    def _acknowledge(self, chunk: OutputChunk) -> None:
        self._unacknowledged += len(chunk.data)
        if self._unacknowledged >= WINDOW // 4:
            self.connection.notify("acknowledge", {"id": self.id, "bytes": self._unacknowledged})
            self._unacknowledged = 0

    def _end(self, _: Future[Any]) -> None:
        self.connection.stop_listening(self.id)
        self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            waiting, self._readable = self._readable, None
        if waiting:
            waiting.set_result(None)
