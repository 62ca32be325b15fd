"""Generates the files that the workloads use."""

import os
import random
import subprocess
from pathlib import Path

FILES_PER_FOLDER = 15
OLD_TIME = 1_600_000_000
# Judged by size and time alone, the index holds in every copy, and no guest has to hash the files first.
COMMIT = """
git init -q; git config core.checkStat minimal; git config core.trustctime false; git add .
git -c user.name=bench -c user.email=bench@example.test -c gc.auto=0 commit -qm all; git gc -q
"""


def make_tree(root: Path, files: int) -> None:
    """Source-like files of about 4 KB, three folders deep, the same in every run."""
    chance = random.Random(1)
    for index in range(files):
        folder = index // FILES_PER_FOLDER
        path = root / f"part{folder // 100}/module{folder // 10 % 10}/unit{folder % 10}/{index}.c"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (f"static int value_{chance.getrandbits(40):x} = {line};\n" for line in range(chance.randint(10, 220)))
        path.write_text("".join(lines) + ("/* needle */\n" if index == 0 else ""))
        os.utime(path, (OLD_TIME, OLD_TIME))


def make_archive(work: Path, name: str, files: int, is_repository: bool = False) -> Path:
    """Returns a tar file that holds the folder `name`, which also stays in `work`."""
    make_tree(work / name, files)
    if is_repository:
        subprocess.run(["sh", "-ec", COMMIT], cwd=work / name, check=True)
    subprocess.run(["tar", "-cf", f"{name}.tar", name], cwd=work, check=True)
    return work / f"{name}.tar"
