"""Moves and manages files, for both clients."""

import base64
import itertools
import os
import posixpath
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import _archives
from ._connection import Connection
from ._errors import FileTooLargeException, NotAFolderException, NotFoundException
from ._steps import Steps, in_thread, wait_for
from ._transfer import WINDOW, Transfer, pieces
from ._types import Data, EntryInfo, Json, StrPath, WriteInfo


class Download:
    """The content of a file or the archive of a folder, as it arrives. It must be closed."""

    def __init__(
        self, connection: Connection, method: str, path: StrPath, user: str | None, max_size: int | None
    ) -> None:
        self._path, self._max_size, self._size = os.fspath(path), max_size, 0
        self._transfer = Transfer(connection)
        self._transfer.end_with(self._transfer.begin(method, {"path": self._path, "user": user, "window": WINDOW}))

    def read(self) -> Steps[bytes]:
        """Returns the next piece. It is empty at the end, which is when a failure is raised."""
        while chunk := (yield from self._transfer.read()):
            self._size += len(chunk.data)
            if self._max_size is not None and self._size > self._max_size:
                raise FileTooLargeException(f"{self._path} has more than {self._max_size} bytes")
            if chunk.data:
                return chunk.data
        yield self._transfer.response
        return b""

    def copy_to(self, write: Callable[[bytes], object]) -> Steps[Json]:
        try:
            while piece := (yield from self.read()):
                write(piece)
        finally:
            self.close()
        return dict((yield from wait_for(self._transfer.response)))

    def close(self) -> None:
        self._transfer.cancel()


class FileOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def open(self, path: StrPath, user: str | None, max_size: int | None) -> Download:
        return Download(self._connection, "readFile", path, user, max_size)

    def read(self, path: StrPath, format: str, user: str | None, max_size: int | None) -> Steps[str | bytes]:
        if format not in ("text", "bytes"):
            raise ValueError(f"format must be 'text', 'bytes' or 'stream', and not {format!r}")
        content = bytearray()
        yield from self.open(path, user, max_size).copy_to(content.extend)
        return content.decode() if format == "text" else bytes(content)

    def write(self, path: StrPath, data: Data, user: str | None, mode: int | None) -> Steps[WriteInfo]:
        params: Json = {"user": user, "mode": mode}
        rest = pieces(data)
        # If the source fails at once, the file keeps its content.
        start = list(itertools.islice(rest, 2))
        if len(start) < 2:
            return (
                yield from self.change(
                    "writeFile", path, {**params, "data": base64.b64encode(b"".join(start)).decode()}
                )
            )
        return (yield from self._upload("writeFile", path, params, itertools.chain(start, rest)))

    def upload(self, source: StrPath, path: StrPath, user: str | None) -> Steps[WriteInfo]:
        if (local := Path(source)).is_dir():
            return (yield from self._upload("writeFolder", path, {"user": user}, _archives.pack(local)))
        with local.open("rb") as file:
            return (yield from self.write(path, file, user, local.stat().st_mode & 0o777))

    def download_folder(
        self, path: StrPath, destination: StrPath, user: str | None, max_size: int | None
    ) -> Steps[list[str]]:
        folder = Path(destination)
        _archives.check_destination(folder)
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        # The archive is kept beside its destination, because the temporary folder may be in memory.
        with tempfile.TemporaryFile(dir=folder if folder.exists() else folder.absolute().parent) as archive:
            result = yield from Download(self._connection, "readFolder", path, user, max_size).copy_to(archive.write)
            archive.seek(0)
            left_out = yield from in_thread(lambda: _archives.unpack(archive, folder))
        return [*result["skipped"], *left_out]

    def change(self, method: str, path: StrPath, params: Json) -> Steps[WriteInfo]:
        return _write_info(path, (yield self._connection.request(method, {"path": os.fspath(path), **params})))

    def get_info(self, path: StrPath, user: str | None) -> Steps[EntryInfo]:
        result = yield self._connection.request("stat", {"path": os.fspath(path), "user": user})
        return _entry_info(os.fspath(path), result["entry"])

    def exists(self, path: StrPath, user: str | None) -> Steps[bool]:
        try:
            yield from self.get_info(path, user)
        except (NotFoundException, NotAFolderException):
            return False
        return True

    def entries(self, path: StrPath, user: str | None) -> Steps[list[EntryInfo]]:
        result = yield self._connection.request("listFolder", {"path": os.fspath(path), "user": user})
        return [_entry_info(posixpath.join(path, entry["name"]), entry) for entry in result["entries"]]

    def _upload(self, method: str, path: StrPath, params: Json, data: Data) -> Steps[WriteInfo]:
        transfer = Transfer(self._connection)
        transfer.end_with(transfer.begin(method, {"path": os.fspath(path), **params}))
        try:
            yield from transfer.send(data)
            transfer.send_piece(None)
            return _write_info(path, (yield transfer.response))
        finally:
            transfer.cancel()


def _write_info(path: StrPath, result: Json) -> WriteInfo:
    return WriteInfo(os.fspath(path), result["call"], result["notes"])


def _entry_info(path: str, entry: Json) -> EntryInfo:
    return EntryInfo(entry["name"], path, entry["type"], entry["size"], entry["mode"], entry["modified"])
