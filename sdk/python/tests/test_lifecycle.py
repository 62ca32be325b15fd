"""A sandbox's start and end."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import vmtool

# The forked child stays until its input ends, and must not keep the VM alive.
OWNER = """
import os, sys, vmtool
sandbox = vmtool.Sandbox()
sandbox.files.write("file", "work")
sandbox.commands.run("sleep 6000", background=True)
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(sandbox.request("info")["pid"], sandbox.workspace, flush=True)
os.read(int(sys.argv[1]), 1)
"""


def family_of(pid):
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
    ]
    return [pid, *(member for child in children for member in family_of(child))]


def is_alive(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def wait_until_gone(processes, workspace):
    deadline = time.monotonic() + 120
    while left := [*filter(is_alive, processes), *filter(os.path.exists, [workspace])]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


@pytest.mark.parametrize("ending", ["exit", "kill", "kill vmtool too"])
def test_nothing_outlives_the_python_process(ending):
    exit_read, exit_write = os.pipe()
    command = [sys.executable, "-c", OWNER, str(exit_read)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, pass_fds=[exit_read]
    ) as owner:
        server, workspace = owner.stdout.readline().split()
        processes = family_of(int(server))
        assert len(processes) > 1 and Path(workspace, "file").exists()
        if ending == "kill vmtool too":
            os.kill(int(server), signal.SIGKILL)
        if ending != "exit":
            owner.kill()
        os.close(exit_write)
        wait_until_gone(processes, workspace)
    os.close(exit_read)


def test_a_sandbox_that_nothing_refers_to_ends():
    sandbox = vmtool.Sandbox()
    processes, workspace = family_of(sandbox.request("info")["pid"]), sandbox.workspace
    assert os.listdir(workspace) == []
    del sandbox
    gc.collect()
    wait_until_gone(processes, workspace)


def test_the_end_fails_running_and_later_calls_and_leaves_a_given_workspace(tmp_path):
    with vmtool.Sandbox.create(workspace=tmp_path, envs={"GREETING": "hi"}) as sandbox:
        sandbox.commands.run("echo $GREETING > kept")
        running = sandbox.commands.run("sleep 6000", background=True)
        processes = family_of(sandbox.request("info")["pid"])
    assert not any(map(is_alive, processes)) and not sandbox.is_running()
    for attempt in [running.wait, lambda: sandbox.files.read("kept")]:
        with pytest.raises(vmtool.SandboxClosedException):
            attempt()
    assert (tmp_path / "kept").read_text() == "hi\n"


@pytest.mark.parametrize(
    ("options", "cause"), [({"cpus": 0}, "from 1 to 64"), ({"workspace": "/no/such/folder"}, "/no/such/folder")]
)
def test_a_failed_start_names_its_cause(options, cause):
    with pytest.raises(vmtool.StartFailedException, match=cause):
        vmtool.Sandbox(**options)


def test_the_program_is_found_on_the_path_but_not_in_the_workspace(monkeypatch, tmp_path):
    program = Path(os.environ["VMTOOL_BIN"])
    (tmp_path / "vmtool").write_text("#!/bin/sh\necho planted >&2")
    (tmp_path / "vmtool").chmod(0o755)
    monkeypatch.delenv("VMTOOL_BIN")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(vmtool.StartFailedException, match="was not found"):
        vmtool.Sandbox(workspace=tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{program.parent}")
    with pytest.raises(vmtool.StartFailedException, match="from 1 to 64"):
        vmtool.Sandbox(workspace=tmp_path, cpus=0)
