"""Gives the tests a user of their own, with the machine under test. Run them through scripts/test."""

import os
import tempfile
from pathlib import Path

import pytest

from vmtool import Sandbox


@pytest.fixture(scope="session", autouse=True)
def home():
    assert os.geteuid() != 0, "users are not root: run these tests through scripts/test"
    with tempfile.TemporaryDirectory(prefix="vmtool-") as root, pytest.MonkeyPatch.context() as patch:
        for name, folder in [("HOME", "home"), ("XDG_RUNTIME_DIR", "run")]:
            Path(root, folder).mkdir(mode=0o700)
            patch.setenv(name, f"{root}/{folder}")
        patch.setenv("XDG_CACHE_HOME", os.environ["VMTOOL_TEST_CACHE"])
        config = Path(root, "home/.config/vmtool/config.toml")
        config.parent.mkdir(parents=True)
        config.write_text(
            f'backend = "{os.environ["VMTOOL_TEST_BACKEND"]}"\n'
            "[policy]\ndeny-commands = ['forbidden-command']\ndeny-paths = ['forbidden-path']\n"
        )
        yield Path(root, "home")


@pytest.fixture(scope="session")
def sandbox(home):
    """One VM for all the tests that need no options. Each of them uses names of its own."""
    with Sandbox() as shared:
        yield shared
