"""A ``vmtool serve`` process and its JSON-RPC. It has threads of its own, so it serves both clients alike."""

import base64
import contextlib
import itertools
import json
import logging
import os
import queue
import socket
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ._errors import (
    InvalidArgumentException,
    SandboxClosedException,
    SandboxException,
    StartFailedException,
    from_response,
)
from ._types import Json, OutputChunk

T = TypeVar("T")

#: The protocol's limit on one message.
MAX_MESSAGE_SIZE = 64 << 20
#: How long ``vmtool serve`` gets to flush a kept disk and exit.
SHUTDOWN_SECONDS = 45

logger = logging.getLogger("vmtool")
_open_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def new_future() -> Future[T]:
    """Returns a future that cannot be cancelled, so that a thread can always complete it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


class Connection:
    """The session ends when this process's end of its socket closes, which it also does if this process is killed."""

    def __init__(self, command: list[str], shutdown_seconds: float | None = SHUTDOWN_SECONDS) -> None:
        self.notices: deque[str] = deque(maxlen=1000)
        #: Completed when the process has exited.
        self.ended: Future[None] = new_future()
        self._shutdown_seconds = shutdown_seconds
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._pending: dict[int, Future[Any]] = {}
        self._listeners: dict[int, Callable[[OutputChunk], None]] = {}
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._stderr: deque[bytes] = deque(maxlen=40)
        self._has_answered = False
        self._is_closing = False
        self._end_cause: str | None = None
        self._socket, theirs = socket.socketpair()
        _open_connections.add(self)
        try:
            # In a session of its own, it is spared the Ctrl+C that this process may want to handle.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            self._socket.close()
            raise StartFailedException(f"cannot run {command[0]}: {error}") from error
        finally:
            theirs.close()
        self._stderr_reader = _start_thread(self._read_stderr)
        _start_thread(self._write_messages)
        _start_thread(self._read_messages)

    def new_id(self) -> int:
        return next(self._ids)

    def listen(self, id: int, listener: Callable[[OutputChunk], None]) -> None:
        """Has the reading thread call ``listener`` with the output of the request ``id``."""
        self._listeners[id] = listener

    def stop_listening(self, id: int) -> None:
        self._listeners.pop(id, None)

    def request(self, method: str, params: Json, id: int | None = None) -> Future[Any]:
        """Sends a request, without the parameters that are ``None``."""
        id = id or self.new_id()
        given = {name: value for name, value in params.items() if value is not None}
        line = _encode({"id": id, "method": method, "params": given})
        response: Future[Any] = new_future()
        with self._lock:
            if self._is_closing or self._end_cause is not None:
                response.set_exception(self._end_error())
                return response
            self._pending[id] = response
            self._outgoing.put(line)
        return response

    def notify(self, method: str, params: Json) -> None:
        self._outgoing.put(_encode({"method": method, "params": params}))

    def close(self) -> None:
        """Has the session end at once, whatever its calls are doing."""
        if not self._is_closing:
            self._is_closing = True
            self._outgoing.put(None)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def is_open(self) -> bool:
        return not self._is_closing and self._end_cause is None

    def _leave_to_parent(self) -> None:
        """Runs in a forked child, whose copy of the socket would keep the VM alive after its parent has ended."""
        self._lock = threading.Lock()
        self._is_closing = True
        self._end_cause = "the sandbox belongs to the process that this one was forked from"
        self.ended = new_future()
        self.ended.set_result(None)
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)

    def _end_error(self) -> SandboxException:
        has_started = self._has_answered or self._is_closing
        return (SandboxClosedException if has_started else StartFailedException)(
            self._end_cause or "the sandbox is closed"
        )

    def _write_messages(self) -> None:
        # After an error, the reading thread reports why the process has gone.
        with contextlib.suppress(OSError):
            while (line := self._outgoing.get()) is not None:
                self._socket.sendall(line, socket.MSG_NOSIGNAL)

    def _read_stderr(self) -> None:
        if (stderr := self._process.stderr) is not None:
            with stderr:
                for line in iter(lambda: stderr.readline(4096), b""):
                    logger.debug("%s", line.decode(errors="replace").rstrip())
                    self._stderr.append(line)

    def _read_messages(self) -> None:
        cause = None
        try:
            with self._socket.makefile("rb", buffering=1 << 18) as lines:
                while (line := lines.readline(MAX_MESSAGE_SIZE)).endswith(b"\n"):
                    self._deliver(json.loads(line))
        except OSError:
            pass
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            cause = "vmtool serve sent a malformed message, and was stopped"
        self._finish(cause)

    def _deliver(self, message: Json) -> None:
        method, params = message.get("method"), message.get("params", {})
        if method == "output" and (listener := self._listeners.get(params["id"])):
            listener(OutputChunk(params["stream"], base64.b64decode(params["data"])))
        elif method == "notice":
            self._add_notice(params["message"])
        elif method is None and (response := self._pending.get(message["id"])):
            error = from_response(message["error"]) if "error" in message else None
            with self._lock:
                self._has_answered = True
                del self._pending[message["id"]]
            if error:
                response.set_exception(error)
            else:
                response.set_result(message.get("result"))

    def _add_notice(self, message: str) -> None:
        self.notices.append(message)
        logger.warning("%s", message)

    def _finish(self, cause: str | None) -> None:
        """Waits until the process has gone, and fails the requests that it has left unanswered."""
        self._outgoing.put(None)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(self._shutdown_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
        code = self._process.wait()
        self._stderr_reader.join(1)
        self._socket.close()
        printed = b"".join(self._stderr).decode(errors="replace").strip()
        # A session in a pod names, as it ends, the changes that have not reached the workspace.
        if self._is_closing and self._has_answered and printed.startswith("vmtool: "):
            self._add_notice(printed.removeprefix("vmtool: "))
        with self._lock:
            if not self._is_closing:
                self._end_cause = cause or printed or f"vmtool serve has ended with code {code}"
            self._end_cause = self._end_cause or "the sandbox is closed"
            pending, self._pending = self._pending, {}
        for response in pending.values():
            response.set_exception(self._end_error())
        self.ended.set_result(None)


def _encode(message: Json) -> bytes:
    try:
        line = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False, allow_nan=False).encode() + b"\n"
    except ValueError as error:
        # vmtool's refusal of such a line would have no id.
        raise InvalidArgumentException(f"the request is not valid text or holds an invalid number: {error}") from error
    if len(line) > MAX_MESSAGE_SIZE:
        raise InvalidArgumentException("the request is longer than 64 MiB")
    return line


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="vmtool", daemon=True)
    thread.start()
    return thread


def _leave_all_to_parent() -> None:
    for connection in _open_connections:
        connection._leave_to_parent()


os.register_at_fork(after_in_child=_leave_all_to_parent)
