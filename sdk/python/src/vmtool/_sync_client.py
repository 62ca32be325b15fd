"""The blocking client. Several threads can use one sandbox at once."""

import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, Self, Unpack, overload

from ._commands import Process
from ._files import FileOperations
from ._session import Session
from ._steps import run_blocking, wait_for
from ._types import (
    Command,
    CommandOptions,
    CommandResult,
    Data,
    EntryInfo,
    Json,
    OutputChunk,
    SandboxOptions,
    StrPath,
    WriteInfo,
)


class CommandHandle:
    """A command that runs in the background, until it ends or its sandbox does."""

    def __init__(self, session: Session, process: Process) -> None:
        self._session = session
        self._process = process

    @property
    def pid(self) -> int | None:
        """Its process id in the VM, or ``None`` if it ended at once."""
        return self._process.pid

    def __iter__(self) -> Iterator[OutputChunk]:
        """Yields its output as that arrives. From the first chunk on, the command waits for a slow reader."""
        while chunk := run_blocking(self._process.read()):
            yield chunk

    def wait(self) -> CommandResult:
        """Waits until it has ended, and raises as ``commands.run`` does."""
        return run_blocking(self._process.wait())

    def send_stdin(self, data: Data) -> bool:
        """Sends input, if it was started with ``stdin=True`` or a terminal. Returns whether it still takes any."""
        return run_blocking(self._process.transfer.send(data))

    def close_stdin(self) -> None:
        """Ends its input. In a terminal, send Ctrl+D instead."""
        run_blocking(wait_for(self._process.transfer.send_piece(None)))

    def send_signal(self, signal: int) -> bool:
        """Sends a signal to its process group, and returns whether it was still running."""
        return run_blocking(wait_for(self._process.transfer.control("signal", signal=int(signal))))

    def resize(self, rows: int, columns: int) -> None:
        """Changes the size of its terminal."""
        run_blocking(wait_for(self._process.transfer.control("resize", terminal={"rows": rows, "columns": columns})))

    def kill(self) -> None:
        """Kills it and all that it has started, and waits until they have gone."""
        self._process.transfer.cancel()
        run_blocking(wait_for(self._process.transfer.response))


class Commands:
    """Runs commands in the VM."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @overload
    def run(
        self, cmd: Command, background: Literal[False] = False, **options: Unpack[CommandOptions]
    ) -> CommandResult: ...

    @overload
    def run(self, cmd: Command, background: Literal[True], **options: Unpack[CommandOptions]) -> CommandHandle: ...

    def run(
        self, cmd: Command, background: bool = False, **options: Unpack[CommandOptions]
    ) -> CommandResult | CommandHandle:
        """Runs a line in the shell, or a list as a program and its arguments. ``background`` leaves it running.

        Raises ``TimeoutException`` at its time limit, and ``CommandExitException`` for an exit code other than 0.
        """
        process = Process(self._session.connection, cmd, options)
        if not background:
            return run_blocking(process.run())
        run_blocking(process.spawn())
        return CommandHandle(self._session, process)


class Files:
    """The VM's files. A relative path starts at the workspace, and ``user`` is the account whose permissions apply."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._operations = FileOperations(session.connection)

    @overload
    def read(
        self, path: StrPath, format: Literal["text"] = "text", *, user: str | None = None, max_size: int | None = None
    ) -> str: ...

    @overload
    def read(
        self, path: StrPath, format: Literal["bytes"], *, user: str | None = None, max_size: int | None = None
    ) -> bytes: ...

    @overload
    def read(
        self, path: StrPath, format: Literal["stream"], *, user: str | None = None, max_size: int | None = None
    ) -> Generator[bytes, None, None]: ...

    def read(
        self, path: StrPath, format: str = "text", *, user: str | None = None, max_size: int | None = None
    ) -> str | bytes | Generator[bytes, None, None]:
        """Returns a file's content as UTF-8 text, as bytes, or as a stream of pieces that takes bounded memory."""
        if format == "stream":
            return self._stream(path, user, max_size)
        return run_blocking(self._operations.read(path, format, user, max_size))

    def _stream(self, path: StrPath, user: str | None, max_size: int | None) -> Generator[bytes, None, None]:
        download = self._operations.open(path, user, max_size)
        try:
            while piece := run_blocking(download.read()):
                yield piece
        finally:
            download.close()

    def write(self, path: StrPath, data: Data, *, user: str | None = None, mode: int | None = None) -> WriteInfo:
        """Replaces a file's content, and creates the file and its folders if they are missing."""
        return run_blocking(self._operations.write(path, data, user, mode))

    def upload(self, source: StrPath, path: StrPath, *, user: str | None = None) -> WriteInfo:
        """Copies a host file, or the content of a host folder, to ``path`` in the VM."""
        return run_blocking(self._operations.upload(source, path, user))

    def download_folder(
        self, path: StrPath, destination: StrPath, *, user: str | None = None, max_size: int | None = None
    ) -> Sequence[str]:
        """Copies a folder of the VM to a new or empty one on the host.

        Returns the paths that are left out: what cannot be read, special files, and symlinks that lead out of the folder.
        """
        return run_blocking(self._operations.download_folder(path, destination, user, max_size))

    def list(self, path: StrPath = ".", *, user: str | None = None) -> Sequence[EntryInfo]:
        """Returns a folder's entries, sorted by name."""
        return run_blocking(self._operations.entries(path, user))

    def get_info(self, path: StrPath, *, user: str | None = None) -> EntryInfo:
        """Describes what is at ``path``, without following a symlink there."""
        return run_blocking(self._operations.get_info(path, user))

    def exists(self, path: StrPath, *, user: str | None = None) -> bool:
        return run_blocking(self._operations.exists(path, user))

    def make_dir(self, path: StrPath, *, user: str | None = None) -> WriteInfo:
        """Creates a folder and its missing parents."""
        return run_blocking(self._operations.change("makeFolder", path, {"user": user}))

    def remove(self, path: StrPath, *, user: str | None = None) -> WriteInfo:
        """Removes a file, or a folder with all in it."""
        return run_blocking(self._operations.change("remove", path, {"user": user}))

    def rename(self, old_path: StrPath, new_path: StrPath, *, user: str | None = None) -> WriteInfo:
        """Moves a file or a folder within one of the VM's file systems."""
        return run_blocking(self._operations.change("rename", old_path, {"to": os.fspath(new_path), "user": user}))


class Sandbox:
    """A micro-VM. It ends with ``kill``, with its ``with`` block, or at the latest with this process."""

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        """Starts the VM, and returns when it is up."""
        self._session = Session(options)
        self.commands = Commands(self._session)
        self.files = Files(self._session)
        run_blocking(self._session.wait_until_ready())

    @classmethod
    def create(cls, **options: Unpack[SandboxOptions]) -> Self:
        """The same as calling the class."""
        return cls(**options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def sandbox_id(self) -> str:
        """The session's id, which ``vmtool shell --session`` and ``vmtool log --session`` take."""
        return str(self._session.info["id"])

    @property
    def workspace(self) -> str:
        """The workspace's path on the machine that runs the VM."""
        return str(self._session.info["hostWorkspace"])

    @property
    def pod(self) -> str | None:
        """The name of the Kubernetes pod that runs the VM, if one does."""
        return self._session.info.get("pod")

    @property
    def notices(self) -> list[str]:
        """vmtool's latest messages for the user, which also go to the logger ``vmtool``."""
        return list(self._session.connection.notices)

    def is_running(self) -> bool:
        return self._session.connection.is_open()

    def kill(self) -> None:
        """Ends the VM and its commands, and waits until they have gone. A temporary workspace is deleted."""
        run_blocking(self._session.close())

    def get_host(self, port: int) -> str:
        """Makes a port of the VM reachable on the host's loopback, and returns its address there."""
        return run_blocking(self._session.publish(port))

    def log(self) -> list[Json]:
        """Returns the events of the session's audit log."""
        return run_blocking(self._session.log())

    def changes(self) -> list[Json]:
        """Returns the session's calls that have changed the workspace, each with its files."""
        return run_blocking(self._session.list_of("changes", "calls"))

    def diff(self, call: str | None = None, *, stat: bool = False) -> Json:
        """Returns what ``call`` has changed, or else the latest call that has changed something."""
        return dict(run_blocking(self._session.request("diff", {"call": call, "stat": stat})))

    def undo(self, to: str | None = None, *, force: bool = False, dry_run: bool = False) -> Json:
        """Undoes the call ``to`` and all later ones, or else this session's latest. It may raise ``ConflictException``."""
        return run_blocking(self._session.undo(to, force, dry_run))

    def list_forks(self) -> list[Json]:
        return run_blocking(self._session.list_of("listForks", "forks"))

    def create_fork(self, name: str, *, source: str | None = None) -> None:
        """Creates a fork of the workspace, or a copy of the fork ``source``. A sandbox works in it with ``fork=name``."""
        run_blocking(self._session.request("createFork", {"name": name, "from": source}))

    def diff_fork(self, name: str | None = None, *, paths: Sequence[str] = (), stat: bool = False) -> Json:
        """Returns the unmerged changes of a fork, which by default is this sandbox's."""
        return dict(run_blocking(self._session.request("diffFork", {"name": name, "paths": paths, "stat": stat})))

    def merge_fork(
        self, name: str | None = None, *, paths: Sequence[str] = (), dry_run: bool = False, digest: str | None = None
    ) -> Json:
        """Brings a fork's changes to the workspace, if they still have ``digest``. It may raise ``ConflictException``."""
        return run_blocking(
            self._session.merge_fork({"name": name, "paths": paths, "dryRun": dry_run, "digest": digest})
        )

    def remove_fork(self, name: str, *, force: bool = False) -> None:
        """Deletes a fork. Without ``force``, it refuses one that has unmerged work."""
        run_blocking(self._session.request("removeFork", {"name": name, "force": force}))

    def request(self, method: str, params: Json | None = None) -> Any:
        """Calls any method of the protocol that streams nothing, such as the tool ``edit``, and returns its result."""
        return run_blocking(self._session.request(method, params or {}))
