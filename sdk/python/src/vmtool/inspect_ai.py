"""The sandbox provider ``vmtool`` for Inspect AI, which finds it by an entry point."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from ._async_client import AsyncSandbox
from ._errors import (
    FileTooLargeException,
    NotAFolderException,
    NotFoundException,
    SandboxClosedException,
    StartFailedException,
    TimeoutException,
    UnknownUserException,
    VmStoppedException,
)
from ._types import SandboxOptions


class VmtoolConfig(BaseModel):
    """The options of each sample's sandbox, as ``SandboxOptions`` describes them. A plain string names an image."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str | None = None
    cpus: int | None = None
    memory: str | None = None
    allow_hosts: tuple[str, ...] = ()
    remote: str | None = None
    kubernetes: str | None = None
    options: tuple[str, ...] = ()


@contextmanager
def _inspects_errors() -> Iterator[None]:
    """Raises the exceptions that Inspect expects. Those about files are the right ones already."""
    try:
        yield
    except UnknownUserException as error:
        raise SandboxUserUnsupportedError(str(error)) from error
    except (SandboxClosedException, StartFailedException, VmStoppedException) as error:
        raise SandboxUnavailableError(str(error)) from error


class VmtoolSandboxEnvironment(SandboxEnvironment):
    """One sample's VM, with an empty workspace as its working folder."""

    def __init__(self, sandbox: AsyncSandbox, config: VmtoolConfig | None = None) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._config = config or VmtoolConfig()

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * len(os.sched_getaffinity(0))

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> VmtoolConfig:
        return VmtoolConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        config = cast(VmtoolConfig, config) if isinstance(config, BaseModel) else VmtoolConfig(image=config)
        options = cast(SandboxOptions, config.model_dump(exclude_none=True))
        return {"default": cls(await AsyncSandbox.create(**options), config)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).sandbox.kill()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            with _inspects_errors():
                result = await self.sandbox.commands.run(
                    cmd, stdin=input, cwd=cwd, envs=env, user=user, timeout=timeout, check=False, max_output=limit
                )
        except TimeoutException as error:
            message = f"the command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, error.stdout + error.stderr, reason="command") from error
        except (NotFoundException, NotAFolderException) as error:
            # The model may have removed the working folder, which must not end its sample.
            return ExecResult(success=False, returncode=127, stdout="", stderr=str(error))
        if result.start_failure == "permission-denied":
            raise PermissionError(result.stderr.strip())
        stderr = result.stderr + "".join(f"{note}\n" for note in result.notes)
        return ExecResult(
            success=result.exit_code == 0, returncode=result.exit_code, stdout=result.stdout, stderr=stderr
        )

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspects_errors():
            await self.sandbox.files.write(file, contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _inspects_errors():
                content = await self.sandbox.files.read(file, "bytes", user=user, max_size=limit)
        except FileTooLargeException as error:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["vmtool", "shell", "--session", self.sandbox.sandbox_id]
        if self._config.kubernetes and self.sandbox.pod:
            command += ["--kubernetes", self._config.kubernetes, "--pod", self.sandbox.pod]
        elif self._config.remote:
            command += ["--remote", self._config.remote]
        return SandboxConnection(type="vmtool", command=shlex.join(command))


sandboxenv(name="vmtool")(VmtoolSandboxEnvironment)
