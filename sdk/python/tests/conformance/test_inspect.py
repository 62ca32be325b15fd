"""Inspect AI's checks of a sandbox provider, and a real eval."""

import subprocess
import sys

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageTool, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox as samples_sandbox
from inspect_ai.util._sandbox.self_check import *
from manual import examples_in

from vmtool.inspect_ai import VmtoolSandboxEnvironment

SAMPLES = 4


@pytest.fixture(scope="module")
async def sandbox_env():
    environments = await VmtoolSandboxEnvironment.sample_init("self_check", None, {})
    yield environments["default"]
    await VmtoolSandboxEnvironment.sample_cleanup("self_check", None, environments, False)


def test_an_eval_runs_its_samples_at_once_each_in_a_vm_of_its_own(tmp_path):
    boot_ids, workspaces = set(), []

    def answer(messages, *_):
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": "cat question set-up | rev > answer"})
        if isinstance(messages[-1], ChatMessageTool):
            output = ModelOutput.from_content("mockllm/model", "done")
        # Without a count, the mock model would download a tokenizer.
        return output.model_copy(update={"usage": ModelUsage()})

    @scorer(metrics=[accuracy()])
    def from_the_answer_file():
        async def score(state, target):
            boot_ids.add(await samples_sandbox().read_file("/proc/sys/kernel/random/boot_id"))
            workspaces.append(samples_sandbox().as_type(VmtoolSandboxEnvironment).sandbox.workspace)
            # No sample ends until all have their VMs.
            while len(workspaces) < SAMPLES:
                await samples_sandbox().exec(["sleep", "0.5"])
            found = await samples_sandbox().read_file("answer")
            return Score(value=CORRECT if found == target.text else 0, answer=found)

        return score

    samples = [
        Sample(input="Reverse it.", target=f"!{n}ba\n", files={"question": f"ab{n}"}, setup="echo ! > set-up")
        for n in range(SAMPLES)
    ]
    task = inspect_ai.Task(
        samples, solver=[use_tools(bash()), generate()], scorer=from_the_answer_file(), sandbox="vmtool", time_limit=600
    )
    model = get_model("mockllm/model", custom_outputs=answer)
    [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none", max_sandboxes=SAMPLES)
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert len(boot_ids) == SAMPLES
    assert not any((tmp_path / workspace).exists() for workspace in workspaces)


def test_the_manuals_example_finds_the_provider_by_its_entry_point(tmp_path):
    program = examples_in("Inspect AI")
    assert "import vmtool" not in program and "from vmtool" not in program
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
