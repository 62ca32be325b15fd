"""Times workloads on vmtool's share and on virtiofsd, each against the own disk of the same guest, and forks, the network, Pi, and a VM's start and idling."""

import argparse
import contextlib
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import footprint
import forks
import freshness
import journal
import network
import search
import through_pi
from guests import VIRTIOFSD_MODES, Peer, Vmtool

WORKLOADS = ("warm-git-status", "warm-grep", "cold-git-status", "untar", "write-64M", "read-64M")
ON_REPOSITORY = ("search", "freshness", "journal", "network")
ON_NOTHING = ("start", "pi", "idle")
ON_FORKS = ("fork-work", "fork-create", "fork-ready")
ALL = (*WORKLOADS, *ON_REPOSITORY, *ON_NOTHING, *ON_FORKS)
FILES_PER_FOLDER = 15
UNTARRED_FILES = 1000
OLD_TIME = 1_600_000_000


@dataclass
class Place:
    guest: Vmtool | Peer
    folder: str

    def run(self, step: str, workload: str) -> str:
        return self.guest.sh(f"bash /tmp/workloads {step} {workload} {self.folder}")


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


def make_inputs(work: Path, files: int, shares: tuple[str, ...]) -> None:
    make_tree(work / "repository", files)
    make_tree(work / "small", UNTARRED_FILES)
    # Judged by size and time alone, the index holds in every copy, and no guest has to hash the files first.
    commit = "git init -q; git config core.checkStat minimal; git config core.trustctime false; git add .;"
    commit += " git -c user.name=bench -c user.email=bench@example.test -c gc.auto=0 commit -qm all; git gc -q"
    subprocess.run(["sh", "-ec", commit], cwd=work / "repository", check=True)
    for name in ("repository", "small"):
        subprocess.run(["tar", "-cf", f"{name}.tar", name], cwd=work, check=True)
    for share in shares:
        (work / share / "inputs").mkdir(parents=True)
        subprocess.run(["tar", "-xf", "repository.tar", "-C", share], cwd=work, check=True)
        for source in (work / "repository.tar", work / "small.tar", Path(__file__).with_name("workloads")):
            shutil.copy(source, work / share / "inputs")


def measure(workload: str, places: dict[str, Place], rounds: int, ours: Vmtool) -> str:
    """One row of the table. The places take turns, so that a noisy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in places}
    requests: Counter[str] = Counter()
    for turn in range(rounds):
        for name, place in places.items():
            if turn == 0 or not workload.startswith("warm"):
                place.run("prepare", workload)
            before = ours.requests()
            times[name].append(int(place.run("time", workload)) / 1000)
            if name == "ours":
                requests = ours.requests() - before
    median = {name: statistics.median(samples) for name, samples in times.items()}

    def cell(name: str, baseline: str) -> str:
        return f"{median[name] / median[baseline]:.2f}x ({median[name]:.0f} ms)" if name in median else "-"

    kinds = ", ".join(f"{count} {kind}" for kind, count in requests.most_common(5))
    disks = ", ".join(f"{median[name]:.0f}" for name in ("disk", "peer-disk") if name in median)
    cells = [cell("ours", "disk"), *(cell(mode, "peer-disk") for mode in VIRTIOFSD_MODES)]
    return f"| {workload} | {disks} ms | {' | '.join(cells)} | {requests.total()}{kinds and ': '}{kinds} |"


def measure_on_nothing(wanted: set[str], options: argparse.Namespace, machine: str, kernel: Path) -> None:
    with contextlib.ExitStack() as cleanup:
        work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=Path.home())))
        os.environ["XDG_STATE_HOME"] = str(work / "state")
        (work / "empty").mkdir()
        guest = Vmtool(work / "empty", machine, options.cpus, [])
        cleanup.callback(guest.stop)
        guest.sh("true")
        if "start" in wanted:
            print(footprint.start_table(work, kernel, guest, machine, options.rounds) + "\n", flush=True)
        if "pi" in wanted:
            print(through_pi.table(work, guest, [f"--backend={machine}", f"--cpus={options.cpus}"], options.rounds) + "\n", flush=True)
        if "idle" in wanted:
            print(footprint.idle_table(guest) + "\n", flush=True)


def measure_on_repository(wanted: set[str], options: argparse.Namespace, machine: str, kernel: Path) -> None:
    with contextlib.ExitStack() as cleanup:
        # Not in /tmp, which may be in RAM.
        work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=Path.home())))
        make_inputs(work, options.files, ("ours",) if options.no_peer else ("ours", *VIRTIOFSD_MODES))
        servers = network.Servers(work, work / "ours/inputs/ca.pem")
        cleanup.callback(servers.stop)
        os.environ |= servers.environment | {"XDG_STATE_HOME": str(work / "state")}
        ours = Vmtool(work / "ours", machine, options.cpus, servers.options)
        cleanup.callback(ours.stop)
        ours.sh("cp inputs/* /tmp")
        places = {"disk": Place(ours, "/tmp"), "ours": Place(ours, "/workspace")}
        peer = None
        if not options.no_peer:
            shutil.copy(work / "ours/inputs/ca.pem", work / "always/inputs")
            peer = Peer(work, kernel, ours, machine)
            cleanup.callback(peer.stop)
            peer.sh("cp /always/inputs/* /tmp")
            places |= {"peer-disk": Place(peer, "/tmp")} | {mode: Place(peer, f"/{mode}") for mode in VIRTIOFSD_MODES}
        for place in places.values():
            place.run("prepare", "all")

        if wanted.intersection(WORKLOADS):
            print("| Workload | Own disk: ours, peer's | vmtool | virtiofsd, auto | virtiofsd, always | vmtool's FUSE requests |\n" + "|---" * 6 + "|")
        for workload in WORKLOADS:
            # Reading needs the file that writing leaves.
            if workload in wanted or (workload == "write-64M" and "read-64M" in wanted):
                print(measure(workload, places, options.rounds, ours), flush=True)
        if "search" in wanted:
            print("\n" + search.table(ours, options.rounds), flush=True)
        if "freshness" in wanted:
            print("\n" + freshness.table(ours, work / "ours"))
        if "journal" in wanted:
            shutil.copytree(work / "ours/inputs", work / "unjournalled/inputs")
            unjournalled = Vmtool(work / "unjournalled", machine, options.cpus, ["--no-undo"])
            cleanup.callback(unjournalled.stop)
            unjournalled.sh("cp inputs/* /tmp")
            print("\n" + journal.table(ours, unjournalled, options.rounds), flush=True)
        if "network" in wanted:
            print("\n" + network.table(servers, ours, peer, options.rounds))


def measure_on_forks(wanted: set[str], options: argparse.Namespace, machine: str) -> None:
    with contextlib.ExitStack() as cleanup:
        work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=Path.home())))
        os.environ["XDG_STATE_HOME"] = str(work / "state")
        make_inputs(work, options.files, ("plain", "forked") if "fork-work" in wanted else ())
        if "fork-create" in wanted:
            print("\n" + forks.creation_table(work, options.fork_files, options.rounds), flush=True)
        if "fork-ready" in wanted:
            make_tree(work / "repository/node_modules", options.ignored_files)
            (work / "repository/.gitignore").write_text("node_modules\n")
            print("\n" + forks.readiness_table(work / "repository", machine, options.cpus, options.rounds), flush=True)
        if "fork-work" in wanted:
            plain = Vmtool(work / "plain", machine, options.cpus, [])
            cleanup.callback(plain.stop)
            fork = Vmtool(work / "forked", machine, options.cpus, ["--fork=bench"])
            cleanup.callback(fork.stop)
            print("\n" + forks.workload_table(plain, fork, options.rounds), flush=True)


def describe_host(machine: str) -> str:
    processor = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")).split(": ")[1]
    is_emulated = machine == "qemu" or "QEMU TCG" in processor
    return f"{machine} machine, {'under emulation' if is_emulated else 'hardware virtualisation'}, on {os.cpu_count()} of {processor}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--files", type=int, default=6000, help="source files in the repository (default: 6000)")
    parser.add_argument("--fork-files", type=int, default=200_000, help="files in the large project of fork-create (default: 200000)")
    parser.add_argument("--ignored-files", type=int, default=20_000, help="ignored files in the project of fork-ready (default: 20000)")
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many counts (default: 3)")
    parser.add_argument("--cpus", type=int, default=1, help="processors of each guest (default: 1)")
    parser.add_argument("--backend", choices=("auto", "kvm", "qemu"), default="auto")
    parser.add_argument("--no-peer", action="store_true", help="leave virtiofsd and QEMU's networking out")
    parser.add_argument("--only", action="append", choices=ALL, help="run only this workload")
    parser.add_argument("--tuned", action="store_true", help="use the tuned kernel, which is built first")
    parser.add_argument("--rig", action="store_true", help="run on the kvm machine inside an emulated one")
    options = parser.parse_args()

    # It keeps a descriptor for each file that the guest has seen.
    wanted = set(options.only or ALL)
    files_seen = options.files + (UNTARRED_FILES * options.rounds if "untar" in wanted else 0)
    if not options.no_peer and files_seen * 1.2 > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        print("virtiofsd is left out: it would need more descriptors than the hard limit allows")
        options.no_peer = True
    subprocess.run([os.environ["VMTOOL_BIN"], "setup"], check=True, stdout=subprocess.DEVNULL)
    status = json.loads(subprocess.check_output([os.environ["VMTOOL_BIN"], "status", "--json", "--backend", options.backend]))
    kernel = Path(os.environ["XDG_CACHE_HOME"], "vmtool/kernel", "tuned" if status["kernel"] == "tuned" else "stock")
    print(f"{describe_host(status['machine'])}; kernel {status['kernel']}, {options.cpus} vCPU, {options.files} files, median of {options.rounds}\n")
    if wanted.intersection(ON_NOTHING):
        measure_on_nothing(wanted, options, status["machine"], kernel)
    if wanted.difference(ON_NOTHING, ON_FORKS):
        measure_on_repository(wanted, options, status["machine"], kernel)
    if wanted.intersection(ON_FORKS):
        measure_on_forks(wanted, options, status["machine"])


if __name__ == "__main__":
    main()
