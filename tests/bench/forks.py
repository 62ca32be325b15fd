"""What it costs to get a fork: in a small and a large project, and against a git worktree."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from guests import Machine
from measuring import compared, medians, table, time_command

SMALL_PROJECT = 200
FILES_PER_FOLDER = 100
# This makes the fork take the repository over, as it has in most real work.
COMMIT = "cd repository; echo new > new.c; git add new.c; git -c user.name=bench -c user.email=bench@example.test commit -qm new"


def timer(script: str, folder: Path) -> Callable[[], float]:
    """Returns a function that times `script` on the host. The script can use $turn to make names that are new."""
    turns = itertools.count()

    def sample() -> float:
        os.sync()
        return time_command(["sh", "-ec", script], folder, os.environ | {"turn": str(next(turns))})

    return sample


def creation(work: Path, files: int, rounds: int) -> str:
    sizes = {"few": SMALL_PROJECT, "many": files}
    for name, count in sizes.items():
        for index in range(count):
            path = work / name / f"folder{index // FILES_PER_FOLDER}/{index}"
            if index % FILES_PER_FOLDER == 0:
                path.parent.mkdir(parents=True)
            path.touch()
    times = medians({name: timer('"$VMTOOL_BIN" fork new f$turn 2>&1', work / name) for name in sizes}, rounds)
    return table(["Measure", f"{SMALL_PROJECT} files", f"{files:,} files", "Ratio"], [compared("`vmtool fork new`", *times.values())])


def readiness(project: Path, machine: Machine, rounds: int) -> str:
    """`project` is a repository whose ignored files are in node_modules."""
    first_command = f'"$VMTOOL_BIN" exec {" ".join(machine.options())} %s -- test -d node_modules/part0'
    worktree = "git worktree add -q ../{0}$turn; cp -a node_modules ../{0}$turn"
    cases = {
        "Until the files are there": (worktree.format("copy"), '"$VMTOOL_BIN" fork new made$turn 2>&1'),
        "Until a first command has run in a VM": (
            f"{worktree.format('used')}; cd ../used$turn; {first_command % ''}",
            first_command % "--fork used$turn",
        ),
    }
    rows = []
    for name, scripts in cases.items():
        rows.append(compared(name, *medians({script: timer(script, project) for script in scripts}, rounds, warm_up=False).values()))
    return table(["Measure", "`git worktree add` and `cp -a`", "A fork", "Ratio"], rows)
