"""The package and its Inspect provider against the test cluster."""

import os
import shlex
import subprocess
import time

import anyio
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageTool, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec
from inspect_ai.util import sandbox as samples_sandbox

from vmtool import Sandbox, StartFailedException
from vmtool.inspect_ai import VmtoolConfig


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def namespace(home):
    name = f"python-{time.time_ns()}"
    (home / ".kube").mkdir(exist_ok=True)
    (home / ".kube/config").write_text(output_of("tests/kubernetes/add-namespace", name))
    config = 'cpus = 1\nmemory = "512M"\ndisk = "1G"\n[kubernetes]\nimage = "images.test/vmtool:vmtool"\n'
    (home / ".config/vmtool/config.toml").write_text(config)
    yield name
    listed = output_of(os.environ["VMTOOL_BIN"], "kubernetes", "list")
    assert all("deleting" in line for line in listed.splitlines()[1:]), listed


def test_a_workspace_is_downloaded_when_its_sandbox_ends(namespace, tmp_path):
    (tmp_path / "both").write_text("base")
    with Sandbox(kubernetes=namespace, workspace=tmp_path) as sandbox:
        assert sandbox.pod.startswith("vmtool-")
        (tmp_path / "both").write_text("mine")
        sandbox.commands.run("cp both made; echo theirs > both")
    assert [(tmp_path / name).read_text() for name in ("made", "both")] == ["base", "mine"]
    assert f"{sandbox.pod}.tar" in sandbox.notices[-1]


def test_a_pod_that_cannot_start_raises_the_clusters_reason(namespace):
    with pytest.raises(StartFailedException, match="fits on no node .*Insufficient cpu"):
        Sandbox(kubernetes=namespace, cpus=60)


def test_an_inspect_sample_runs_in_a_pod(namespace, tmp_path):
    def answer(messages, *_):
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": "cat question set-up | rev > answer"})
        if isinstance(messages[-1], ChatMessageTool):
            output = ModelOutput.from_content("mockllm/model", "done")
        # Without a count, the mock model would download a tokenizer.
        return output.model_copy(update={"usage": ModelUsage()})

    @scorer(metrics=[accuracy()])
    def through_the_connection():
        async def score(state, target):
            command = shlex.split((await samples_sandbox().connection()).command)
            joined = await anyio.run_process([os.environ["VMTOOL_BIN"], *command[1:]], input=b"cat answer")
            found = await samples_sandbox().read_file("answer")
            return Score(value=CORRECT if found == joined.stdout.decode() == target.text else 0, answer=found)

        return score

    task = inspect_ai.Task(
        [Sample(input="Reverse it.", target="!ba\n", files={"question": "ab"}, setup="echo ! > set-up")],
        solver=[use_tools(bash()), generate()],
        scorer=through_the_connection(),
        sandbox=SandboxEnvironmentSpec("vmtool", VmtoolConfig(kubernetes=namespace)),
    )
    model = get_model("mockllm/model", custom_outputs=answer)
    [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
