"""What an idle VM costs the host."""

import time
from pathlib import Path

from guests import Vmtool
from measuring import table

# By then the guest has trimmed its cache and reported its free memory.
SETTLING_SECONDS = 75
# Two of the bridge's heartbeats.
IDLE_SECONDS = 22


def idle(guest: Vmtool, idle_since: float) -> str:
    def nanoseconds() -> dict[str, int]:
        return {role: processor_time(pid) for role, pid in guest.processes().items()}

    time.sleep(max(0, idle_since + SETTLING_SECONDS - time.monotonic()))
    before = nanoseconds()
    time.sleep(IDLE_SECONDS)
    shares = {role: (after - before[role]) / IDLE_SECONDS / 1e7 for role, after in nanoseconds().items()}
    parts = ", ".join(f"{role} {share:.2f}" for role, share in shares.items())
    anonymous, resident = memory_beyond_guest(guest.processes()["vmm"])
    rows = [
        ["Use of one core", f"{sum(shares.values()):.2f}% ({parts})"],
        ["The VMM's memory beyond the guest's", f"{resident:.1f} MiB, of which {anonymous:.1f} MiB is not shared code"],
    ]
    return table(["An idle session", "vmtool"], rows)


def processor_time(pid: int) -> int:
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def memory_beyond_guest(pid: int) -> tuple[float, float]:
    kib, size = {"Anonymous:": 0, "Rss:": 0}, 0
    for name, amount, *_ in map(str.split, Path(f"/proc/{pid}/smaps").read_text().splitlines()):
        size = int(amount) if name == "Size:" else size
        # Only the guest's RAM comes in mappings this large.
        if name in kib and size < 512 << 10:
            kib[name] += int(amount)
    return kib["Anonymous:"] / 1024, kib["Rss:"] / 1024
