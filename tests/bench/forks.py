"""What a fork costs: working in one against working on the plain share, and getting one against getting a git worktree."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from guests import MEMORY_MIB, Vmtool

WORKLOADS = ("warm-git-status", "warm-grep", "untar")
SMALL_PROJECT = 200
FILES_PER_FOLDER = 100
# This makes the fork take the repository over, as it has in most real work.
COMMIT = "cd repository; echo new > new.c; git add new.c; git -c user.name=bench -c user.email=bench@example.test commit -qm new"


def medians(samplers: list[Callable[[int], float]], rounds: int) -> list[float]:
    """Each sampler gets the number of the round. They go first in turn, and the first round only warms the caches."""
    samples: list[list[float]] = [[] for _ in samplers]
    for turn in range(rounds + 1):
        for index in range(len(samplers))[:: 1 if turn % 2 else -1]:
            samples[index].append(samplers[index](turn))
    return [statistics.median(times[1:]) for times in samples]


def row(name: str, baseline: float, fork: float) -> str:
    return f"| {name} | {baseline:,.0f} ms | {fork:,.0f} ms | {fork / baseline:.2f}x |"


def time_on_host(script: str, folder: Path, turn: int) -> float:
    """The script can use $turn to make names that are new."""
    os.sync()
    begin = time.monotonic()
    subprocess.run(["sh", "-ec", script], cwd=folder, env=os.environ | {"turn": str(turn)}, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return (time.monotonic() - begin) * 1000


def workload_table(plain: Vmtool, fork: Vmtool, rounds: int) -> str:
    def sample(guest: Vmtool, workload: str, turn: int) -> float:
        if turn == 0 or not workload.startswith("warm"):
            guest.sh(f"bash /tmp/workloads prepare {workload} /workspace")
        return int(guest.sh(f"bash /tmp/workloads time {workload} /workspace")) / 1000

    for guest in (plain, fork):
        guest.sh(f"cp inputs/* /tmp; {COMMIT}")
    rows = ["| Workload | The plain share | A fork | Ratio |", "|---|---|---|---|"]
    for workload in WORKLOADS:
        rows.append(row(workload, *medians([partial(sample, guest, workload) for guest in (plain, fork)], rounds)))
    return "\n".join(rows)


def creation_table(work: Path, files: int, rounds: int) -> str:
    sizes = {"few": SMALL_PROJECT, "many": files}
    for name, count in sizes.items():
        for index in range(count):
            path = work / name / f"folder{index // FILES_PER_FOLDER}/{index}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    times = medians([partial(time_on_host, '"$VMTOOL_BIN" fork new f$turn 2>&1', work / name) for name in sizes], rounds)
    return f"| Measure | {SMALL_PROJECT} files | {files:,} files | Ratio |\n|---|---|---|---|\n" + row("`vmtool fork new`", *times)


def readiness_table(project: Path, machine: str, cpus: int, rounds: int) -> str:
    """`project` is a repository whose ignored files are in node_modules."""
    first_command = f'"$VMTOOL_BIN" exec --backend={machine} --cpus={cpus} --memory={MEMORY_MIB} %s -- test -d node_modules/part0'
    worktree = "git worktree add -q ../{0}$turn; cp -a node_modules ../{0}$turn"
    cases = {
        "Until the files are there": (worktree.format("copy"), '"$VMTOOL_BIN" fork new made$turn 2>&1'),
        "Until a first command has run in a VM": (
            f"{worktree.format('used')}; cd ../used$turn; {first_command % ''}",
            first_command % "--fork used$turn",
        ),
    }
    rows = ["| Measure | `git worktree add` and `cp -a` | A fork | Ratio |", "|---|---|---|---|"]
    for name, scripts in cases.items():
        rows.append(row(name, *medians([partial(time_on_host, script, project) for script in scripts], rounds)))
    return "\n".join(rows)
