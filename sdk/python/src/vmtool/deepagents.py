"""A sandbox backend for LangChain's ``deepagents``."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._errors import (
    InvalidArgumentException,
    IsAFolderException,
    NotAFolderException,
    NotFoundException,
    PermissionDeniedException,
    SandboxException,
    TimeoutException,
)
from ._sync_client import Sandbox

DEFAULT_TIMEOUT_SECONDS = 30 * 60
#: The largest file that is downloaded, since a response holds it in memory.
MAX_DOWNLOAD_SIZE = 1 << 30
TIMED_OUT_EXIT_CODE = 124
_ERROR_CODES: dict[type[SandboxException], str] = {
    NotFoundException: "file_not_found",
    PermissionDeniedException: "permission_denied",
    IsAFolderException: "is_directory",
    NotAFolderException: "invalid_path",
    InvalidArgumentException: "invalid_path",
}


class VmtoolSandbox(BaseSandbox):
    """Runs an agent's tools in ``sandbox``, which the caller ends. Its file tools need ``python3`` in the VM."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.sandbox = sandbox
        self._default_timeout = timeout

    @property
    def id(self) -> str:
        return self.sandbox.sandbox_id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        limit = self._default_timeout if timeout is None else timeout
        try:
            result = self.sandbox.commands.run(command, timeout=limit, merge_stderr=True, check=False)
            exit_code, remarks = result.exit_code, result.notes
        except TimeoutException as error:
            result, exit_code = error.result, TIMED_OUT_EXIT_CODE
            remarks = [f"The command timed out after {limit} seconds.", *result.notes]
        return ExecuteResponse("\n".join([result.stdout, *remarks]), exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.sandbox.files.write(_absolute(path), content)
        except SandboxException as error:
            return FileUploadResponse(path, error=_code_for(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(
                path, self.sandbox.files.read(_absolute(path), "bytes", max_size=MAX_DOWNLOAD_SIZE)
            )
        except SandboxException as error:
            return FileDownloadResponse(path, error=_code_for(error))


def _absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise InvalidArgumentException(f"{path!r} is not an absolute path")
    return path


def _code_for(error: SandboxException) -> str:
    # A code would hide the note that tells the model which of vmtool's rules it has met.
    return str(error) if "[vmtool" in str(error) else _ERROR_CODES.get(type(error), str(error))
