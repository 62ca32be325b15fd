"""The speed of the workspace's file system: against the guest's own disk, virtiofsd and microsandbox, and beside a writer."""

import statistics
from collections import Counter, defaultdict
from functools import partial

from guests import VIRTIOFSD_MODES, Guest, Microsandbox, Qemu, Vmtool
from measuring import compared, in_turns, medians, ms, table

TITLES = {
    "warm-git-status": "Warm `git status`",
    "warm-grep": "Warm `grep -r`",
    "cold-git-status": "Cold `git status`",
    "untar": "untar small files",
    "write-64M": "Write 64 MiB",
    "read-64M": "Read 64 MiB",
    "rewrite-64M": "Write 64 MiB, just after deleting 64 MiB",
    "build": "Compile and link nine C files",
    "warm-grep-untarred": "Warm `grep -r` in them",
    "delete": "Delete them",
}
AGAINST_VIRTIOFSD = ("warm-git-status", "warm-grep", "cold-git-status", "untar", "write-64M", "read-64M")
# Each of these leaves what the next one needs.
AGAINST_MICROSANDBOX = ("untar", "warm-grep-untarred", "delete")


def time_and_count(guest: Guest, workload: str, folder: str) -> tuple[float, Counter[str]]:
    """Returns the time of a prepared workload, and the FUSE requests that it has made if the guest is vmtool's."""
    requests = guest.requests if isinstance(guest, Vmtool) else Counter
    before = requests()
    return guest.time_prepared(workload, folder), requests() - before


def describe(requests: Counter[str]) -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in requests.most_common(5) if count >= 50)
    return f"{requests.total():,}" + (f" ({kinds})" if kinds else "")


def against_virtiofsd(workloads: list[str], ours: Vmtool, peer: Qemu | None, rounds: int) -> str:
    places: dict[str, tuple[Guest, str]] = {"disk": (ours, "/tmp"), "ours": (ours, "/workspace")}
    if peer:
        places |= {"peer's disk": (peer, "/tmp")} | {mode: (peer, f"/{mode}") for mode in VIRTIOFSD_MODES}
    for guest, folder in places.values():
        guest.prepare("all", folder)

    def row(workload: str) -> list[str]:
        samples, requests = defaultdict(list), {}
        for name in in_turns(places, rounds):
            guest, folder = places[name]
            if not samples[name] or not workload.startswith("warm"):
                guest.prepare(workload, folder)
            time, requests[name] = time_and_count(guest, workload, folder)
            samples[name].append(time)
        median = {name: statistics.median(times) for name, times in samples.items()}

        def cell(name: str, baseline: str) -> str:
            return f"{median[name] / median[baseline]:.2f}x ({ms(median[name])})" if name in median else "-"

        disks = ", ".join(ms(median[name]) for name in ("disk", "peer's disk") if name in median)
        peers = [cell(mode, "peer's disk") for mode in VIRTIOFSD_MODES]
        return [TITLES[workload], disks, cell("ours", "disk"), *peers, describe(requests["ours"])]

    heading = ["Workload", "Own disk: vmtool's guest, QEMU's", "vmtool", "virtiofsd, auto", "virtiofsd, always", "vmtool's requests"]
    return table(heading, [row(workload) for workload in workloads])


def against_microsandbox(ours: Vmtool, peer: Microsandbox, rounds: int) -> str:
    samples, requests = defaultdict(list), {}
    for guest in in_turns((peer, ours), rounds):
        for workload in AGAINST_MICROSANDBOX:
            guest.prepare(workload)
            time, requests[guest, workload] = time_and_count(guest, workload, "/workspace")
            samples[guest, workload].append(time)
    rows = []
    for workload in AGAINST_MICROSANDBOX:
        times = (statistics.median(samples[guest, workload]) for guest in (peer, ours))
        rows.append([*compared(TITLES[workload], *times), describe(requests[ours, workload])])
    return table(["Workload", "microsandbox", "vmtool", "Ratio", "vmtool's requests"], rows)


def beside_a_writer(ours: Vmtool, rounds: int) -> str:
    cases = {"stat-beside-fsync": "Beside an `fsync` of 64 MiB", "stat-beside-write": "Beside the writing and the `fsync`"}
    median = medians({workload: partial(ours.time, workload) for workload in ("stat", *cases)}, rounds)
    rows = [compared(title, median["stat"], median[workload]) for workload, title in cases.items()]
    return table(["A `stat` that reaches the server", "Alone", "Beside the writer", "Ratio"], rows)


def compare(workloads: tuple[str, ...], guests: dict[str, Vmtool], rounds: int) -> str:
    """Compares the second of two of vmtool's guests with the first."""
    rows = []
    for workload in workloads:
        if workload.startswith("warm"):
            for guest in guests.values():
                guest.prepare(workload)
        median = medians({name: partial(guest.time, workload) for name, guest in guests.items()}, rounds)
        rows.append(compared(TITLES[workload], *median.values()))
    return table(["Workload", *guests, "Ratio"], rows)
