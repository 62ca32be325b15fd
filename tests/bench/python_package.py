"""What the Python package adds to the bare protocol, and what several sandboxes cost at once."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import vmtool
from guests import Machine, Vmtool, family_of
from measuring import compared, medians, ms, table

SANDBOXES = 8
CALLS_PER_ROUND = 100


def milliseconds(work: Callable[[], object]) -> float:
    begin = time.monotonic()
    work()
    return (time.monotonic() - begin) * 1000


def overhead(bare: Vmtool, sandbox: vmtool.Sandbox, rounds: int) -> str:
    """Both sides send `run` to a VM of their own, and take turns after every call."""
    samplers = {
        "bare": lambda: milliseconds(lambda: bare.call("run", {"command": "true"})),
        "package": lambda: milliseconds(lambda: sandbox.commands.run("true")),
    }
    times = medians(samplers, rounds * CALLS_PER_ROUND)
    row = compared("Running `true`", times["bare"], times["package"])
    return table(["A call", "The bare protocol", "`commands.run`", "Ratio"], [row])


def at_once(machine: Machine, rounds: int) -> str:
    def start(_: int) -> vmtool.Sandbox:
        sandbox = vmtool.Sandbox(options=machine.options())
        sandbox.commands.run("true")
        return sandbox

    def sample(count: int) -> tuple[float, float]:
        sandboxes: list[vmtool.Sandbox] = []
        with ThreadPoolExecutor(count) as pool:
            elapsed = milliseconds(lambda: sandboxes.extend(pool.map(start, range(count))))
            memory = sum(proportional_mib(pid) for one in sandboxes for pid in family_of(one.request("info")["pid"]))
            list(pool.map(vmtool.Sandbox.kill, sandboxes))
        return elapsed, memory

    rows = []
    for count in (1, SANDBOXES):
        elapsed, memory = map(statistics.median, zip(*(sample(count) for _ in range(rounds))))
        rows.append([str(count), ms(elapsed), f"{memory:,.0f} MiB"])
    return table(["Sandboxes started at once", "Until each has run `true`", "Host memory"], rows)


def proportional_mib(pid: int) -> float:
    """A page that several processes share is divided among them, unless the process forbids reading its mappings."""
    try:
        text, field = Path(f"/proc/{pid}/smaps_rollup").read_text(), "\nPss:"
    except PermissionError:
        text, field = Path(f"/proc/{pid}/status").read_text(), "\nVmRSS:"
    return int(text.partition(field)[2].split()[0]) / 1024
