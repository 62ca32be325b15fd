"""The examples of docs/python.md."""

import os
import re
from pathlib import Path


def examples_in(heading):
    """Returns the code under a heading of the second level, as one program."""
    page = Path(os.environ["VMTOOL_TEST_SOURCE"], "docs/python.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert blocks, heading
    return "\n".join(blocks)
