"""Measures vmtool against its peers, and prints the tables of docs/performance.md."""

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import forks
import freshness
import idling
import inputs
import network
import python_package
import search
import share
import starting
import through_pi
import vmtool
from guests import VIRTIOFSD_MODES, Machine, Microsandbox, Qemu, Vmtool

ON_KVM_ONLY = ("exits", "microsandbox")
# The rest takes too long under two layers of emulation, and tells nothing about the kvm machine.
IN_THE_RIG = ("start", *ON_KVM_ONLY, "idle")


class Bench:
    """Each section is a method that returns a table. The inputs and guests are made when a section first needs them."""

    def __init__(self, options: argparse.Namespace, machine: str, kernel: Path, cleanup: contextlib.ExitStack) -> None:
        self.options, self.rounds, self.kernel, self.cleanup = options, options.rounds, kernel, cleanup
        self.small = Machine(machine, options.cpus, 1024)
        # The guests of the share's workloads keep all their files in memory.
        self.large = Machine(machine, options.cpus, 4096)
        # Not in /tmp, which may be in RAM.
        self.work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=Path.home())))
        os.environ["XDG_STATE_HOME"] = str(self.work / "state")

    @cached_property
    def _small_archive(self) -> Path:
        return inputs.make_archive(self.work, "small", self.options.small_files)

    @cached_property
    def _repository_archive(self) -> Path:
        return inputs.make_archive(self.work, "repository", self.options.files, is_repository=True)

    def _workspace(self, name: str, with_repository: bool = False) -> Path:
        folder = self.work / name
        (folder / "inputs").mkdir(parents=True)
        for source in (self._small_archive, Path(__file__).with_name("workloads")):
            shutil.copy(source, folder / "inputs")
        if with_repository:
            shutil.copy(self._repository_archive, folder / "inputs")
            subprocess.run(["tar", "-xf", self._repository_archive, "-C", folder], check=True)
        return folder

    def _start(self, workspace: Path, machine: Machine, *options: str, env: dict[str, str] | None = None) -> Vmtool:
        guest = Vmtool(workspace, machine, *options, env=env)
        self.cleanup.callback(guest.stop)
        guest.sh("cp inputs/* /tmp")
        return guest

    @cached_property
    def _small_guest(self) -> Vmtool:
        return self._start(self._workspace("small-guest"), self.small)

    @cached_property
    def _servers(self) -> network.Servers:
        servers = network.Servers(self.work)
        self.cleanup.callback(servers.stop)
        return servers

    @cached_property
    def _ours(self) -> Vmtool:
        workspace = self._workspace("ours", with_repository=True)
        return self._start(workspace, self.large, *self._servers.options, env=os.environ | self._servers.environment)

    @cached_property
    def _qemu(self) -> Qemu | None:
        if self.options.no_peer:
            return None
        # It keeps a descriptor for each file that the guest has seen.
        if (self.options.files + self.options.small_files * self.rounds) * 1.2 > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
            print("QEMU is left out: virtiofsd would need more descriptors than the hard limit allows", file=sys.stderr)
            return None
        for mode in VIRTIOFSD_MODES:
            shutil.copy(self._servers.authority, self._workspace(mode, with_repository=True) / "inputs")
        peer = Qemu(self.work, self.kernel, self._ours)
        self.cleanup.callback(peer.stop)
        peer.sh("cp /always/inputs/* /tmp")
        return peer

    @cached_property
    def _microsandbox(self) -> Microsandbox:
        peer = Microsandbox(self.options.microsandbox, self.work, self._workspace("msb-share"), self.small)
        self.cleanup.callback(peer.stop)
        return peer

    def start(self) -> str:
        peers: dict[str, Callable[[], float]] = {}
        if self.small.name == "kvm" and self.options.microsandbox:
            peers["microsandbox"] = partial(starting.time_microsandbox, self._microsandbox)
        elif not self.options.no_peer:
            peers["Bare QEMU"] = starting.bare_qemu(self.work, self.kernel, self._small_guest)
        return starting.times(self.work, self._workspace("start"), self.small, peers, self.rounds * 2 - 1)

    def exits(self) -> str:
        return starting.exits(self.work, self._workspace("exits"), self.small)

    def microsandbox(self) -> str:
        self._microsandbox.sh("cp inputs/* /tmp")
        result = share.against_microsandbox(self._small_guest, self._microsandbox, self.rounds)
        self._microsandbox.stop()
        return result

    def pi_start(self) -> str:
        return through_pi.starts(self.work, self.small.options(), self.rounds)

    def pi(self) -> str:
        return through_pi.calls(self.work, self._small_guest, self.rounds)

    def python(self) -> str:
        with vmtool.Sandbox(workspace=self._workspace("python"), options=["--root", *self.small.options()]) as sandbox:
            overhead = python_package.overhead(self._start(self._workspace("bare"), self.small), sandbox, self.rounds)
        return f"{overhead}\n\n{python_package.at_once(self.small, self.rounds)}"

    def share(self) -> str:
        wanted = set(self.options.workload or share.AGAINST_VIRTIOFSD)
        # Reading needs the file that writing leaves.
        wanted |= {"write-64M"} if "read-64M" in wanted else set()
        return share.against_virtiofsd([name for name in share.AGAINST_VIRTIOFSD if name in wanted], self._ours, self._qemu, self.rounds)

    def search(self) -> str:
        self._ours.prepare("all", "/tmp")
        return search.tools(self._ours, self.rounds)

    def writer(self) -> str:
        return share.beside_a_writer(self._small_guest, self.rounds * 2 - 1)

    def freshness(self) -> str:
        return freshness.delays(self._ours, self.rounds * 2 - 1)

    def journal(self) -> str:
        without = self._start(self._workspace("unjournalled"), self.large, "--no-undo")
        guests = {"With `--no-undo`": without, "With the journal": self._start(self._workspace("journalled"), self.large)}
        return share.compare(("untar", "build", "write-64M", "rewrite-64M"), guests, self.rounds)

    def fork_work(self) -> str:
        plain = self._start(self._workspace("plain", with_repository=True), self.large)
        fork = self._start(self._workspace("forked", with_repository=True), self.large, "--fork=bench")
        for guest in (plain, fork):
            guest.sh(forks.COMMIT)
        return share.compare(("warm-git-status", "warm-grep", "untar"), {"The plain share": plain, "A fork": fork}, self.rounds)

    def fork_create(self) -> str:
        return forks.creation(self.work, self.options.fork_files, self.rounds * 2 - 1)

    def fork_ready(self) -> str:
        project = self._workspace("ready", with_repository=True) / "repository"
        inputs.make_tree(project / "node_modules", self.options.ignored_files)
        (project / ".gitignore").write_text("node_modules\n")
        return forks.readiness(project, self.small, self.rounds)

    def network(self) -> str:
        return network.throughput(self._servers, self._ours, self._qemu, self.rounds)

    @cached_property
    def idle_guest(self) -> tuple[Vmtool, float]:
        """A guest that is left alone, and the time of its last call."""
        return self._start(self._workspace("idle"), self.small), time.monotonic()

    def idle(self) -> str:
        return idling.idle(*self.idle_guest)


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        Bench.start, Bench.exits, Bench.microsandbox, Bench.pi_start, Bench.pi, Bench.python, Bench.share, Bench.search,
        Bench.writer, Bench.freshness, Bench.journal, Bench.network, Bench.fork_work, Bench.fork_create, Bench.fork_ready, Bench.idle,
    )
}


def describe_host(machine: str) -> str:
    processor = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")).split(": ")[1]
    is_emulated = machine == "qemu" or "QEMU TCG" in processor
    return f"{machine} machine, {'under emulation' if is_emulated else 'on hardware virtualisation'}, with {len(os.sched_getaffinity(0))} of {processor}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=SECTIONS, help="print only this section; can be repeated")
    parser.add_argument("--workload", action="append", choices=share.AGAINST_VIRTIOFSD, help="run only this row of the share section")
    parser.add_argument("--rounds", type=int, default=3, help="samples for each median; quick measures take more (default: 3)")
    parser.add_argument("--files", type=int, default=6000, help="source files in the repository (default: 6000)")
    parser.add_argument("--small-files", type=int, help="files in the archive to untar (default: 1000, or 100 in the rig)")
    parser.add_argument("--fork-files", type=int, default=200_000, help="files in the large project of fork-create (default: 200000)")
    parser.add_argument("--ignored-files", type=int, default=20_000, help="ignored files in the project of fork-ready (default: 20000)")
    parser.add_argument("--cpus", type=int, default=1, help="processors of each guest (default: 1)")
    parser.add_argument("--backend", choices=("auto", "kvm", "qemu"), default="auto")
    parser.add_argument("--no-peer", action="store_true", help="leave QEMU, virtiofsd and microsandbox out")
    parser.add_argument("--microsandbox", type=Path, metavar="MSB", help="microsandbox's program (default: one that scripts/bench installs)")
    parser.add_argument("--tuned", action="store_true", help="use the tuned kernel, which is built first")
    parser.add_argument("--rig", action="store_true", help=f"run on the kvm machine inside an emulated one; by default only {', '.join(IN_THE_RIG)}")
    options = parser.parse_args()
    options.small_files = options.small_files or (100 if options.rig else 1000)
    return options


def choose_sections(options: argparse.Namespace, machine: str) -> list[str]:
    impossible = {} if options.microsandbox else {"microsandbox": "it needs KVM and microsandbox, so leave out --no-peer, or add --rig"}
    if machine != "kvm":
        impossible |= dict.fromkeys(ON_KVM_ONLY, "it needs KVM; on this host, add --rig")
    for name in set(options.only or ()).intersection(impossible):
        sys.exit(f"cannot measure {name}: {impossible[name]}")
    wanted = options.only or (IN_THE_RIG if options.rig else SECTIONS)
    return [name for name in SECTIONS if name in wanted and name not in impossible]


def main() -> None:
    options = parse_options()
    program = os.environ["VMTOOL_BIN"]
    subprocess.run([program, "setup", *Machine(options.backend, options.cpus, 1024).options()], check=True, stdout=subprocess.DEVNULL)
    status = json.loads(subprocess.check_output([program, "status", "--json", "--backend", options.backend]))
    kernel = Path(os.environ["XDG_CACHE_HOME"], "vmtool/kernel", "tuned" if status["kernel"] == "tuned" else "stock")
    sections = choose_sections(options, status["machine"])
    print(f"{describe_host(status['machine'])}; kernel {status['kernel']}, {options.cpus} vCPU")
    print(f"{options.rounds} rounds; {options.files:,} files in the repository, and {options.small_files:,} to untar", flush=True)
    with contextlib.ExitStack() as cleanup:
        bench = Bench(options, status["machine"], kernel, cleanup)
        if "idle" in sections:
            # It settles while the other sections run.
            _ = bench.idle_guest
        for name in sections:
            begin = time.monotonic()
            print("\n" + SECTIONS[name](bench), flush=True)
            print(f"({name} took {time.monotonic() - begin:.0f} s)", file=sys.stderr)


if __name__ == "__main__":
    main()
