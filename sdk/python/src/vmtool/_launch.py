"""Finds the ``vmtool`` program, and builds the command line that starts a session."""

import importlib.metadata
import os
import shutil
from functools import cache
from pathlib import Path

from ._errors import StartFailedException
from ._types import SandboxOptions

_VALUE_FLAGS = ("workspace", "fork", "image", "cpus", "memory", "remote", "kubernetes")


def serve_command(options: SandboxOptions) -> list[str]:
    """Returns the program and the arguments for a sandbox with these options."""
    if unknown := options.keys() - SandboxOptions.__annotations__.keys():
        raise TypeError(f"a sandbox has no option {min(unknown)!r}; it has {', '.join(SandboxOptions.__annotations__)}")
    for name in ("allow_hosts", "options"):
        if isinstance(options.get(name), str):
            raise TypeError(f"{name} must be a list of strings, and not one string")
    workspace = options.get("workspace")
    flags = [f"--{name}={value}" for name in _VALUE_FLAGS if (value := options.get(name)) is not None]
    flags += ["--temporary"] if workspace is None else []
    flags += [f"--allow-host={rule}" for rule in options.get("allow_hosts", [])]
    flags += [
        f"--env={name}" + ("" if value is None else f"={value}") for name, value in options.get("envs", {}).items()
    ]
    return [
        _find_program(None if workspace is None else Path(workspace).resolve()),
        "serve",
        *flags,
        *options.get("options", []),
    ]


def _find_program(workspace: Path | None) -> str:
    """Returns the program that VMTOOL_BIN names, or else the wheel's, or else one on PATH that no VM could have planted."""

    def is_trusted(path: str) -> bool:
        return os.path.isabs(path) and not (workspace and Path(path).resolve().is_relative_to(workspace))

    on_path = (shutil.which("vmtool", path=folder) for folder in os.get_exec_path() if is_trusted(folder))
    found = (
        os.environ.get("VMTOOL_BIN")
        or _bundled_program()
        or next((one for one in on_path if one and is_trusted(one)), None)
    )
    if found is None:
        raise StartFailedException(
            "vmtool was not found; install its wheel, put it on PATH outside the workspace, or set VMTOOL_BIN"
        )
    return found


@cache
def _bundled_program() -> str | None:
    try:
        files = importlib.metadata.files("vmtool") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    programs = (Path(file.locate()).resolve() for file in files if file.parts[-2:] == ("bin", "vmtool"))
    return next((str(program) for program in programs if program.is_file()), None)
