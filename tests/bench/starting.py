"""What a start costs: its time against a peer's, and its exits from the guest to the VMM."""

import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from guests import Machine, Microsandbox, Vmtool, bare_machine
from measuring import compared, medians, ms, table, time_command

POWER_OFF = "#include <sys/reboot.h>\nint main(void) { return reboot(RB_POWER_OFF); }"


def ways_to_start(work: Path, machine: Machine) -> dict[str, dict[str, str]]:
    """Makes the snapshot, and returns the environments in which vmtool starts from it and cold."""
    subprocess.run([os.environ["VMTOOL_BIN"], "setup", *machine.options()], check=True, stdout=subprocess.DEVNULL)
    config = work / "cold/vmtool/config.toml"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text("snapshot = false\n")
    return {"from the snapshot": dict(os.environ), "cold": os.environ | {"XDG_CONFIG_HOME": str(work / "cold")}}


def bare_qemu(work: Path, kernel: Path, like: Vmtool) -> Callable[[], float]:
    """Returns a function that times QEMU's boot to an init that exits."""
    folder = work / "bare"
    folder.mkdir()
    subprocess.run(["cc", "-xc", "-static", "-s", "-o", "init", "-"], input=POWER_OFF, text=True, check=True, cwd=folder)
    subprocess.run("echo init | cpio --quiet -oH newc > initrd", shell=True, check=True, cwd=folder)
    return partial(time_command, [*bare_machine(like, kernel, folder / "initrd"), "-serial", "null"], folder)


def time_microsandbox(peer: Microsandbox) -> float:
    begin = time.monotonic()
    peer.run_true()
    return (time.monotonic() - begin) * 1000


def times(work: Path, workspace: Path, machine: Machine, peers: dict[str, Callable[[], float]], rounds: int) -> str:
    """`peers` has at most one entry."""
    command = [os.environ["VMTOOL_BIN"], "exec", *machine.options(), "--", "true"]
    ours = {way: partial(time_command, command, workspace, env) for way, env in ways_to_start(work, machine).items()}
    median = medians(peers | ours, rounds)
    title = "Start, run `true`, exit"
    for peer in peers:
        return table([title, peer, "vmtool", "Ratio"], [compared(way.capitalize(), median[peer], median[way]) for way in ours])
    return table([title, "vmtool"], [[way.capitalize(), ms(median[way])] for way in ours])


def exits(work: Path, workspace: Path, machine: Machine) -> str:
    def row(name: str, counts: Counter[str]) -> list[str]:
        return [name, f"{counts.total():,}", ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common() if count) or "-"]

    rows = []
    for way, env in ways_to_start(work, machine).items():
        guest = Vmtool(workspace, machine, env=env)
        rows.append(row(f"A start, {way}", guest.exits()))
        guest.stop()

    guest = Vmtool(workspace, machine)
    guest.sh("cp inputs/* /tmp")
    guest.prepare("untar")
    requests_before, exits_before = guest.requests(), guest.exits()
    guest.time_prepared("untar")
    counts, requests = guest.exits() - exits_before, (guest.requests() - requests_before).total()
    guest.stop()
    rows.append(row(f"A command that makes {requests:,} FUSE requests (untar)", counts))
    rows.append(["For each of those requests", f"{counts.total() / requests:.3f}", "-"])
    return table(["Exits to user space", "Count", "Reasons"], rows)
