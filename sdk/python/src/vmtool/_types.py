"""The options and results that both clients share."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple, TypedDict

#: A JSON object, as ``docs/protocol.md`` describes it.
Json = dict[str, Any]
#: A path on the host or in the VM.
StrPath = str | os.PathLike[str]
#: Bytes to send. Text is encoded as UTF-8, and a file or an iterable is streamed.
Data = str | bytes | IO[bytes] | IO[str] | Iterable[bytes]
#: A line for the shell, or a program and its arguments.
Command = str | Sequence[str]


class SandboxOptions(TypedDict, total=False):
    """How a sandbox is started. The user's config file applies too."""

    #: The host folder that the VM has at ``/workspace``. By default it is an empty one, which goes with the sandbox.
    workspace: StrPath
    #: The fork of the workspace that takes the changes.
    fork: str
    #: An OCI image to use in place of the host's tools.
    image: str
    cpus: int
    #: A size such as ``"2G"``.
    memory: str
    #: Variables for every command, which are not filtered. ``None`` passes the host's value.
    envs: Mapping[str, str | None]
    #: Rules for the hosts that the VM may connect to.
    allow_hosts: Sequence[str]
    #: A command such as ``"ssh build"``, which reaches the machine that is to run the VM.
    remote: str
    #: A namespace of Kubernetes, in which a pod is made for the VM. It works on a copy of ``workspace``.
    kubernetes: str
    #: Further options of ``vmtool serve``, such as ``["--docker"]``.
    options: Sequence[str]


class CommandOptions(TypedDict, total=False):
    """How a command is run."""

    #: The folder to start in, which may be relative to the workspace.
    cwd: StrPath | None
    #: Variables to add. One that the environment filter drops gets a note instead.
    envs: Mapping[str, str] | None
    #: The name or the id of one of the VM's accounts.
    user: str | None
    #: Seconds after which the command is killed, with all that it has started. ``None`` and 0 set no limit.
    timeout: float | None
    #: The input, or ``True`` to keep it open for ``send_stdin``. By default it is empty.
    stdin: Data | bool | None
    #: Called with each piece of text. The asyncio client awaits the result if it can.
    on_stdout: Callable[[str], object] | None
    on_stderr: Callable[[str], object] | None
    #: Whether standard error goes to standard output.
    merge_stderr: bool
    #: The rows and columns of a terminal to run in.
    terminal: tuple[int, int] | None
    #: Whether an exit code other than 0 raises ``CommandExitException``, as it does by default.
    check: bool
    #: How many bytes the result keeps of the end of each stream. The default is 16 MiB.
    max_output: int


@dataclass(frozen=True)
class CommandResult:
    """How a command ended, and what it printed."""

    #: 128 + n for signal n, and so 137 after a timeout or ``kill``.
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    #: Whether the start of a stream is missing, because it had more than ``max_output`` bytes.
    truncated: bool
    timed_out: bool
    #: Why the program could not be started, such as ``"not-found"``. The exit code is then 126 or 127.
    start_failure: str | None
    #: The call's name, for ``diff`` and ``undo``.
    call: str
    #: What vmtool has to tell the model, such as why something was refused.
    notes: list[str]

    @property
    def stdout(self) -> str:
        """Standard output, with whatever is not UTF-8 replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Standard error, with whatever is not UTF-8 replaced."""
        return self.stderr_bytes.decode(errors="replace")


class OutputChunk(NamedTuple):
    """A piece of a command's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class EntryInfo:
    """A name in one of the VM's folders."""

    name: str
    path: str
    type: Literal["file", "folder", "symlink", "other"]
    size: int
    #: The permission bits.
    mode: int
    #: Seconds since 1970.
    modified: float


@dataclass(frozen=True)
class WriteInfo:
    """The result of a change to the VM's files."""

    path: str
    #: The call's name, for ``diff`` and ``undo``.
    call: str
    #: What vmtool has to tell the model, such as that the change was held for the user.
    notes: list[str]
