"""LangChain's tests of a sandbox backend."""

import posixpath
import subprocess
import sys

import pytest
from deepagents.backends import FilesystemBackend
from langchain_tests.integration_tests import SandboxIntegrationTests
from manual import examples_in

import vmtool
from vmtool.deepagents import VmtoolSandbox

WANT_RELATIVE_PATHS = [
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
]
# The tests that contradict deepagents itself.
EXPECTED_FAILURES = {
    "test_write_existing_file_fails": "deepagents defines `write` to replace an existing file",
    "test_glob_with_directories": "deepagents defines `glob` to match only regular files",
    **dict.fromkeys(WANT_RELATIVE_PATHS, "deepagents needs absolute paths from `glob`, or its deny rules do not apply"),
}


class WithRelativePaths(VmtoolSandbox):
    def glob(self, pattern, path=None):
        result = super().glob(pattern, path)
        for match in result.matches:
            match["path"] = posixpath.relpath(match["path"], path)
        return result


@pytest.fixture(scope="module")
def backend():
    with vmtool.Sandbox() as sandbox:
        # Two of the tests run `python`, which Debian does not have.
        sandbox.commands.run("ln -sf $(command -v python3) /usr/local/bin/python", user="root")
        yield VmtoolSandbox(sandbox)


class TestVmtoolSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend

    @pytest.fixture(autouse=True)
    def expect_failures(self, request):
        if reason := EXPECTED_FAILURES.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.mark.parametrize("name", WANT_RELATIVE_PATHS)
def test_only_the_form_of_the_paths_fails_a_test_of_glob(backend, name):
    getattr(TestVmtoolSandbox(), name)(WithRelativePaths(backend.sandbox), f"/tmp/relative/{name}")


def test_deepagents_own_backend_has_the_behaviour_behind_each_expected_failure(tmp_path):
    (tmp_path / "file").write_text("old")
    (tmp_path / "folder").mkdir()
    own = FilesystemBackend(tmp_path, virtual_mode=True)
    assert own.write("/file", "new").error is None and (tmp_path / "file").read_text() == "new"
    assert [match["path"] for match in own.glob("*", "/").matches] == ["/file"]


def test_the_manuals_example_runs(tmp_path):
    subprocess.run([sys.executable, "-c", examples_in("deepagents")], cwd=tmp_path, check=True)
