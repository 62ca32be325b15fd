"""Runs commands, for both clients."""

import codecs
import os
import signal
from collections.abc import Iterator
from concurrent.futures import Future

from ._connection import Connection
from ._errors import CommandExitException, TimeoutException
from ._steps import Steps, call_back, first_of, wait_for
from ._transfer import WINDOW, Transfer, pieces
from ._types import Command, CommandOptions, CommandResult, Json, OutputChunk

DEFAULT_MAX_OUTPUT = 16 << 20
KILLED_EXIT_CODE = 128 + signal.SIGKILL


class _Tail:
    """The last ``limit`` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes = bytearray()
        self.is_truncated = False

    def append(self, data: bytes) -> None:
        self._bytes += data
        if (excess := len(self._bytes) - self._limit) > 0:
            del self._bytes[:excess]
            self.is_truncated = True

    def content(self) -> bytes:
        return bytes(self._bytes)


class Process:
    """One command. Its callbacks are called while somebody waits for it or reads from it."""

    def __init__(self, connection: Connection, command: Command, options: CommandOptions) -> None:
        if unknown := options.keys() - CommandOptions.__annotations__.keys():
            known = ", ".join(CommandOptions.__annotations__)
            raise TypeError(f"a command has no option {min(unknown)!r}; it has {known}")
        self.pid: int | None = None
        self._options = options
        self._params = _params_for(command, options)
        limit = options.get("max_output", DEFAULT_MAX_OUTPUT)
        self._tails = {"stdout": _Tail(limit), "stderr": _Tail(limit)}
        callbacks = {"stdout": options.get("on_stdout"), "stderr": options.get("on_stderr")}
        decoder = codecs.getincrementaldecoder("utf-8")
        self._callbacks = {name: (call, decoder("replace")) for name, call in callbacks.items() if call}
        stdin = options.get("stdin")
        self._input: Iterator[bytes] | None = None if stdin is None or isinstance(stdin, bool) else pieces(stdin)
        self._sent: Future[bool] | None = None
        self.transfer = Transfer(connection, backlog=limit)
        tails = self._tails
        self.transfer.on_arrival = lambda chunk: tails[chunk.stream].append(chunk.data)

    def run(self) -> Steps[CommandResult]:
        """Runs the command to its end, and kills it if the caller is interrupted."""
        if self._callbacks:
            self.transfer.pace()
        self.transfer.end_with(self.transfer.begin("run", self._params))
        try:
            return (yield from self.wait())
        finally:
            self.transfer.cancel()

    def spawn(self) -> Steps[None]:
        """Returns when the command runs, and has been sent its ``stdin``."""
        started = self.transfer.begin("spawn", self._params)
        self.transfer.end_with(self.transfer.connection.request("wait", {"id": self.transfer.id}))
        try:
            self.pid = (yield started)["pid"]
            while sent := self._feed():
                yield sent
        except BaseException:
            self.transfer.cancel()
            raise

    def read(self) -> Steps[OutputChunk | None]:
        """Returns the next chunk after passing it to its callback, or ``None`` at the end."""
        self.transfer.pace()
        # A command may take no more input until its output has been read.
        while (sent := self._feed()) and not (readable := self.transfer.readable()).done():
            yield first_of(sent, readable)
        chunk = yield from self.transfer.read()
        for stream, (callback, decoder) in self._callbacks.items():
            if (chunk is None or chunk.stream == stream) and (
                text := decoder.decode(chunk.data if chunk else b"", chunk is None)
            ):
                yield from call_back(callback, text)
        return chunk

    def wait(self) -> Steps[CommandResult]:
        if self._callbacks or self.transfer.is_paced():
            while (yield from self.read()):
                pass
        while sent := self._feed():
            yield sent
        result = self._result((yield from wait_for(self.transfer.response)))
        if result.timed_out:
            raise TimeoutException(result)
        if result.exit_code != 0 and self._options.get("check", True):
            raise CommandExitException(result)
        return result

    def _feed(self) -> Future[bool] | None:
        """Sends the next piece of ``stdin`` once the last has been taken. Returns what to wait for, if any is left."""
        if self._input is None:
            return None
        if self._sent is None or self._sent.done():
            takes_input = self._sent is None or (self._sent.exception() is None and self._sent.result())
            piece = next(self._input, None) if takes_input else None
            self._sent = self.transfer.send_piece(piece)
            if piece is None:
                self._input = None
                return None
        return self._sent

    def _result(self, ended: Json) -> CommandResult:
        stdout, stderr = self._tails.values()
        return CommandResult(
            exit_code=KILLED_EXIT_CODE if ended["exitCode"] is None else ended["exitCode"],
            stdout_bytes=stdout.content(),
            stderr_bytes=stderr.content(),
            truncated=stdout.is_truncated or stderr.is_truncated,
            timed_out=ended["timedOut"],
            start_failure=ended["startFailure"],
            call=ended["call"],
            notes=ended["notes"],
        )


def _params_for(command: Command, options: CommandOptions) -> Json:
    cwd, terminal, stdin = options.get("cwd"), options.get("terminal"), options.get("stdin")
    return {
        **({"command": command} if isinstance(command, str) else {"argv": [os.fspath(word) for word in command]}),
        "cwd": None if cwd is None else os.fspath(cwd),
        "env": dict(options.get("envs") or {}),
        "user": options.get("user"),
        "timeout": options.get("timeout") or None,
        "stdin": stdin is not None and stdin is not False,
        "mergeStderr": options.get("merge_stderr"),
        "terminal": terminal and {"rows": terminal[0], "columns": terminal[1]},
        "window": WINDOW,
    }
