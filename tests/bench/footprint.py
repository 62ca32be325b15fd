"""What a VM costs besides its work: its start, the VMM's memory, and the processor while it idles."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from guests import MEMORY_MIB, Vmtool, bare_machine

POWER_OFF = "#include <sys/reboot.h>\nint main(void) { return reboot(RB_POWER_OFF); }"
# By then the guest has trimmed its cache and reported its free memory.
SETTLING_SECONDS = 75
IDLE_SECONDS = 20


def start_table(work: Path, kernel: Path, like: Vmtool, machine: str, rounds: int) -> str:
    folder = work / "bare"
    folder.mkdir()
    subprocess.run(["cc", "-xc", "-static", "-s", "-o", "init", "-"], input=POWER_OFF, text=True, check=True, cwd=folder)
    subprocess.run("echo init | cpio --quiet -oH newc > initrd", shell=True, check=True, cwd=folder)
    commands = [
        [*bare_machine(like, machine, kernel, folder / "initrd"), "-serial", "null"],
        [os.environ["VMTOOL_BIN"], "exec", f"--backend={machine}", f"--cpus={like.cpus}", f"--memory={MEMORY_MIB}", "--", "true"],
    ]

    def timed(command: list[str]) -> float:
        begin = time.monotonic()
        subprocess.run(command, check=True, cwd=folder, stdin=subprocess.DEVNULL)
        return (time.monotonic() - begin) * 1000

    bare, ours = map(statistics.median, zip(*([timed(command) for command in commands] for _ in range(rounds))))
    heading = "| Start | Bare QEMU, to an init that exits | vmtool | Ratio |\n" + "|---" * 4 + "|"
    return f"{heading}\n| `exec -- true` | {bare:.0f} ms | {ours:.0f} ms | {ours / bare:.2f}x |"


def idle_table(guest: Vmtool) -> str:
    def nanoseconds() -> dict[str, int]:
        spent = lambda pid: sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return {role: spent(pid) for role, pid in guest.processes().items()}

    guest.sh("true")
    time.sleep(SETTLING_SECONDS)
    before = nanoseconds()
    time.sleep(IDLE_SECONDS)
    shares = {role: (after - before[role]) / IDLE_SECONDS / 1e7 for role, after in nanoseconds().items()}
    parts = ", ".join(f"{role} {share:.2f}" for role, share in shares.items())
    anonymous, resident = memory_beyond_guest(guest.processes()["vmm"])
    rows = [
        "| Idle | vmtool |",
        "|---|---|",
        f"| Of one core | {sum(shares.values()):.2f}% ({parts}) |",
        f"| The VMM's memory beyond the guest's | {resident:.1f} MiB, of which {anonymous:.1f} is no shared code |",
    ]
    return "\n".join(rows)


def memory_beyond_guest(pid: int) -> tuple[float, float]:
    kib, size = {"Anonymous:": 0, "Rss:": 0}, 0
    for name, amount, *_ in map(str.split, Path(f"/proc/{pid}/smaps").read_text().splitlines()):
        size = int(amount) if name == "Size:" else size
        # Only the guest's RAM comes in mappings this large.
        if name in kib and size < 512 << 10:
            kib[name] += int(amount)
    return kib["Anonymous:"] / 1024, kib["Rss:"] / 1024
