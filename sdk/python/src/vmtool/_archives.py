"""Packs a host folder into a tar archive, and unpacks an archive from the VM, which is not trusted."""

import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ._errors import AlreadyExistsException, SandboxException
from ._transfer import PIECE_SIZE


def pack(folder: Path) -> Iterator[bytes]:
    """Yields the archive of the files, folders and symlinks below ``folder``, in pieces of about ``PIECE_SIZE``."""
    buffer = bytearray()
    for part in _entries(folder, ""):
        buffer += part
        if len(buffer) >= PIECE_SIZE:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)


def _entries(folder: Path, prefix: str) -> Iterator[bytes]:
    for path in sorted(folder.iterdir()):
        info, stat = tarfile.TarInfo(prefix + path.name), path.lstat()
        info.mode, info.mtime = stat.st_mode & 0o777, int(stat.st_mtime)
        if path.is_symlink():
            info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
            yield info.tobuf()
        elif path.is_dir():
            info.type = tarfile.DIRTYPE
            yield info.tobuf()
            yield from _entries(path, f"{info.name}/")
        elif path.is_file():
            info.size = stat.st_size
            yield info.tobuf()
            yield from _content(path, info.size)
            yield bytes(-info.size % tarfile.BLOCKSIZE)


def _content(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size:
            if not (piece := file.read(min(size, PIECE_SIZE))):
                raise SandboxException(f"{path} shrank while it was being sent; try again")
            size -= len(piece)
            yield piece


def check_destination(folder: Path) -> None:
    """Fails unless ``folder`` is missing or empty, so that a download replaces nothing, and follows no symlink in it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise AlreadyExistsException(f"{folder} exists already; name a new or empty folder")


def unpack(archive: IO[bytes], folder: Path) -> list[str]:
    """Unpacks into the missing or empty ``folder``, and returns the names that it has left out.

    It leaves out whatever is not a file, a folder, or a symlink that stays within ``folder``.
    """
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    top = folder.resolve()
    skipped, links = [], []
    try:
        with tarfile.open(fileobj=archive, mode="r:") as entries:
            for entry in entries:
                name = PurePosixPath(entry.name)
                if name.is_absolute() or ".." in name.parts:
                    skipped.append(entry.name)
                elif entry.isdir():
                    (top / name).mkdir(parents=True, exist_ok=True)
                elif entry.type == tarfile.REGTYPE and (content := entries.extractfile(entry)) and not entry.issparse():
                    _write_file(top / name, entry, content)
                elif entry.issym():
                    links.append(entry)
                else:
                    skipped.append(entry.name)
    except tarfile.TarError as error:
        raise SandboxException(f"the VM sent a malformed archive: {error}") from error
    return skipped + _make_links(top, links)


def _write_file(path: Path, entry: tarfile.TarInfo, content: IO[bytes]) -> None:
    mode = 0o777 if entry.mode & 0o100 else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        shutil.copyfileobj(content, file, PIECE_SIZE)
    os.utime(path, (entry.mtime, entry.mtime))


def _make_links(top: Path, links: list[tarfile.TarInfo]) -> list[str]:
    """Creates the symlinks that stay within ``top``, and returns the names of the others.

    They come last, so that no file is written through one. A target may climb only at its start, from a real folder, so
    that it cannot climb out by way of another symlink.
    """
    skipped = []
    for link in links:
        path, target = top / link.name, PurePosixPath(link.linkname)
        climbs = target.parts.count("..")
        is_plain = not target.is_absolute() and target.parts[:climbs] == ("..",) * climbs
        if is_plain and climbs < len(path.relative_to(top).parts) and os.path.realpath(path.parent) == str(path.parent):
            path.symlink_to(link.linkname)
        else:
            skipped.append(link.name)
    return skipped
