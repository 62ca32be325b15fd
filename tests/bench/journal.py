"""What the undo journal adds, between two of vmtool's guests that differ only in keeping one."""

import statistics

from guests import Vmtool

WORKLOADS = ("untar", "build", "write-64M", "rewrite-64M")


def table(with_journal: Vmtool, without: Vmtool, rounds: int) -> str:
    guests = [with_journal, without]
    rows = ["| Workload | With the journal | With --no-undo | Ratio |", "|---|---|---|---|"]
    for workload in WORKLOADS:
        times: dict[Vmtool, list[float]] = {guest: [] for guest in guests}
        # The first round only warms the caches. Each guest goes first in turn.
        for turn in range(rounds + 1):
            for guest in guests[:: 1 if turn % 2 else -1]:
                guest.sh(f"bash /tmp/workloads prepare {workload} /workspace")
                times[guest].append(int(guest.sh(f"bash /tmp/workloads time {workload} /workspace")) / 1000)
        on, off = (statistics.median(times[guest][1:]) for guest in guests)
        rows.append(f"| {workload} | {on:.0f} ms | {off:.0f} ms | {on / off:.2f}x |")
    return "\n".join(rows)
