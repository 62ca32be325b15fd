"""The policy, the guard, the environment filter, the audit log and the journal apply to processes and to files."""

import json
from pathlib import Path

import pytest

import vmtool


def test_the_policy_applies(sandbox, tmp_path):
    for command in ["echo forbidden-command", ["echo", "forbidden-command"]]:
        result = sandbox.commands.run(command, check=False)
        assert (result.exit_code, result.stdout) == (126, "") and "deny-commands" in result.notes[0]
    sandbox.commands.run("mkdir policy; echo hidden | tee policy/forbidden-path policy/open")
    (tmp_path / "source").mkdir()
    (tmp_path / "source/forbidden-path").write_text("replaced")
    for attempt in [
        lambda: sandbox.files.read("policy/forbidden-path"),
        lambda: sandbox.files.write("policy/forbidden-path", ""),
        lambda: sandbox.files.rename("policy/open", "policy/forbidden-path"),
        lambda: sandbox.files.upload(tmp_path / "source", "policy"),
    ]:
        with pytest.raises(vmtool.PermissionDeniedException, match="deny-paths"):
            attempt()
    assert sandbox.files.download_folder("policy", tmp_path / "out") == ["forbidden-path"]
    assert Path(sandbox.workspace, "policy/forbidden-path").read_text() == "hidden\n"


def test_a_secret_variable_is_dropped_with_a_note(sandbox):
    result = sandbox.commands.run("echo [$SOME_API_KEY] $PLAIN", envs={"SOME_API_KEY": "made-up", "PLAIN": "kept"})
    assert result.stdout == "[] kept\n" and "SOME_API_KEY" in result.notes[0]
    assert "made-up" not in json.dumps(sandbox.log())


def test_the_guard_the_log_and_the_journal_apply(tmp_path):
    (tmp_path / "notes").write_text("mine\n")
    (tmp_path / ".env").write_text("SOME_API_KEY=a-made-up-value-0123456789\n")
    with vmtool.Sandbox(workspace=tmp_path) as sandbox:
        assert "held" in sandbox.files.write(".envrc", "echo planted", user="root").notes[0]
        assert not (tmp_path / ".envrc").exists()
        with pytest.raises(PermissionError, match="rule secret refused"):
            sandbox.files.read(".env", user="root")

        written = sandbox.files.write("notes", "theirs\n")
        ran = sandbox.commands.run(["touch", "made"])
        assert "-mine\n+theirs\n" in sandbox.diff(written.call)["files"][0]["diff"]
        assert [file["path"] for file in sandbox.diff()["files"]] == ["made"]
        assert [call["id"] for call in sandbox.changes()][1:] == [written.call, ran.call]
        assert {"readFile", "writeFile"} <= {event.get("tool") for event in sandbox.log()}
        assert "touch" in json.dumps(sandbox.log())

        assert sandbox.undo(dry_run=True)["calls"] == [ran.call] and (tmp_path / "made").exists()
        (tmp_path / "notes").write_text("mine again\n")
        with pytest.raises(vmtool.ConflictException, match="notes"):
            sandbox.undo(written.call)
        assert (tmp_path / "made").exists()
        redo = sandbox.undo(written.call, force=True)["call"]
        assert (sandbox.files.read("notes"), sandbox.files.exists("made")) == ("mine\n", False)
        sandbox.undo(redo)
        assert (tmp_path / "notes").read_text() == "mine again\n"
        with pytest.raises(vmtool.NotFoundException):
            sandbox.diff("no-such-call")


def test_a_fork_is_reviewed_merged_and_removed(tmp_path):
    (tmp_path / "file").write_text("old\n")
    with vmtool.Sandbox(workspace=tmp_path, fork="try") as sandbox:
        sandbox.files.write("file", "new\n")
        assert (tmp_path / "file").read_text() == "old\n"
        seen = sandbox.diff_fork()
        assert "-old\n+new\n" in seen["files"][0]["diff"]
        sandbox.create_fork("copy", source="try")
        assert sorted(fork["name"] for fork in sandbox.list_forks()) == ["copy", "try"]
        with pytest.raises(vmtool.AlreadyExistsException):
            sandbox.create_fork("copy")
        with pytest.raises(vmtool.SandboxException, match="not merged"):
            sandbox.remove_fork("copy")

        sandbox.files.write("file", "newer\n")
        with pytest.raises(vmtool.SandboxException):
            sandbox.merge_fork(digest=seen["digest"])
        assert sandbox.merge_fork()["done"] and (tmp_path / "file").read_text() == "newer\n"
        with pytest.raises(vmtool.ConflictException, match="file"):
            sandbox.merge_fork("copy")
        sandbox.remove_fork("copy", force=True)
        with pytest.raises(vmtool.NotFoundException):
            sandbox.diff_fork("copy")


def test_an_unknown_parameter_is_an_error(sandbox):
    with pytest.raises(vmtool.InvalidArgumentException, match="cwd"):
        sandbox.request("bash", {"command": "touch unknown-parameter", "cwd": "/"})
    assert not sandbox.files.exists("unknown-parameter")
