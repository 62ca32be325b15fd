"""The exceptions. Those about files are also Python's own, such as ``FileNotFoundError``."""

from ._types import CommandResult, Json

JSON_RPC_FAILURE = -32000


class SandboxException(Exception):
    """The base of all of this package's exceptions. The message names the cause and the cure."""


class StartFailedException(SandboxException):
    """No VM could be started, so nothing has run."""


class VmStoppedException(SandboxException):
    """The VM stopped during the call, which may have run in part. The next call starts a new VM."""


class SandboxClosedException(SandboxException):
    """The sandbox has ended, and takes no more calls."""


class SandboxLeakException(SandboxException):
    """A probe got out of the VM. Do not go on."""


class InvalidArgumentException(SandboxException, ValueError):
    """The request would fail again unless it is changed."""


class UnknownUserException(InvalidArgumentException):
    """The VM has no account of that name."""


class NotFoundException(SandboxException, FileNotFoundError):
    """A file, a folder, a call or a fork does not exist."""


class PermissionDeniedException(SandboxException, PermissionError):
    """A file's permissions, vmtool's guard or its policy forbid the operation."""


class IsAFolderException(SandboxException, IsADirectoryError):
    """The path names a folder, where a file is needed."""


class NotAFolderException(SandboxException, NotADirectoryError):
    """The path, or a part of it, is not a folder."""


class AlreadyExistsException(SandboxException, FileExistsError):
    """Something of that name exists already."""


class NotEnoughSpaceException(SandboxException, OSError):
    """The disk is full."""


class FileTooLargeException(SandboxException):
    """A file or a folder has more bytes than ``max_size`` allows."""


class ConflictException(SandboxException):
    """An undo or a merge has changed nothing, because it would overwrite other changes. ``report`` has the details."""

    def __init__(self, message: str, report: Json) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


class _CommandException(SandboxException):
    def __init__(self, result: CommandResult) -> None:
        super().__init__(result)
        self.result = result

    @property
    def exit_code(self) -> int:
        return self.result.exit_code

    @property
    def stdout(self) -> str:
        return self.result.stdout

    @property
    def stderr(self) -> str:
        return self.result.stderr

    def __str__(self) -> str:
        ending = "timed out" if self.result.timed_out else f"exited with code {self.exit_code}"
        # The VM has written this text, so it must not reach a terminal as it is.
        errors = f", and its errors end with {self.stderr[-1000:]!r}" if self.stderr else ""
        return "\n".join([f"the command {ending}{errors}", *self.result.notes])


class CommandExitException(_CommandException):
    """A command has exited with a code other than 0. ``result`` has its output."""


class TimeoutException(_CommandException, TimeoutError):
    """A command was killed at its time limit. ``result`` has its output so far."""


_BY_KIND: dict[str, type[SandboxException]] = {
    "already-exists": AlreadyExistsException,
    "invalid-request": InvalidArgumentException,
    "is-a-folder": IsAFolderException,
    "no-space": NotEnoughSpaceException,
    "not-a-folder": NotAFolderException,
    "not-found": NotFoundException,
    "permission-denied": PermissionDeniedException,
    "sandbox-leak": SandboxLeakException,
    "session-ended": SandboxClosedException,
    "start-failed": StartFailedException,
    "unknown-user": UnknownUserException,
    "vm-stopped": VmStoppedException,
}


def from_response(error: Json) -> SandboxException:
    """Returns the exception for a JSON-RPC error."""
    message, data = error["message"], error.get("data")
    if error["code"] != JSON_RPC_FAILURE:
        return InvalidArgumentException(f"{message}: {data}" if data else message)
    return _BY_KIND.get((data or {}).get("kind", ""), SandboxException)(message)
