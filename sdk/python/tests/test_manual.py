"""The manual's examples hold. Those of the adapters are run beside their conformance suites."""

import subprocess
import sys

import pytest
from manual import examples_in


@pytest.mark.parametrize(
    "headings", [["Sandboxes", "Commands", "Files"], ["Undo and forks"], ["asyncio"]], ids=" ".join
)
def test_the_examples_run(headings, tmp_path):
    program = "\n".join(map(examples_in, headings))
    assert "assert " in program
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
