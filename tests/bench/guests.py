"""The benchmark's VMs: vmtool's, plain QEMU with virtiofsd and its user networking, and microsandbox."""

import base64
import json
import os
import re
import shutil
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VIRTIOFSD_MODES = ("auto", "always")


@dataclass(frozen=True)
class Machine:
    """What all guests of one comparison have in common."""

    # It is kvm only if vmtool's own check has found KVM usable.
    name: str
    cpus: int
    memory_mib: int

    def options(self) -> list[str]:
        return [f"--backend={self.name}", f"--cpus={self.cpus}", f"--memory={self.memory_mib}"]


def start(command: list[str], **options: Any) -> subprocess.Popen[str]:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, **options)


def words_of(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")


def family_of(ancestor: int) -> list[int]:
    """Returns a process and all its descendants."""
    pids = [ancestor]
    for pid in pids:
        pids += [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]
    return pids


class Guest:
    def sh(self, command: str) -> str:
        raise NotImplementedError

    def prepare(self, workload: str, folder: str = "/workspace") -> None:
        self.sh(f"bash /tmp/workloads prepare {workload} {folder}")

    def time(self, workload: str, folder: str = "/workspace") -> float:
        """Prepares a workload, unless it is a warm one, and returns the milliseconds that it then takes."""
        if not workload.startswith("warm"):
            self.prepare(workload, folder)
        return self.time_prepared(workload, folder)

    def time_prepared(self, workload: str, folder: str = "/workspace") -> float:
        return int(self.sh(f"bash /tmp/workloads time {workload} {folder}")) / 1000


class Vmtool(Guest):
    def __init__(self, workspace: Path, machine: Machine, *options: str, env: dict[str, str] | None = None) -> None:
        self.workspace, self.machine = workspace, machine
        command = [os.environ["VMTOOL_BIN"], "serve", "--root", f"--workspace={workspace}", *machine.options(), *options]
        self.process = start(command, env=env)

    def call(self, method: str, params: dict[str, str]) -> tuple[Any, str]:
        print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=self.process.stdin)
        output = b""
        for message in map(json.loads, self.process.stdout):
            if message.get("method") == "output":
                output += base64.b64decode(message["params"]["data"])
            elif "result" in message:
                return message["result"], output.decode()
            elif "error" in message:
                raise RuntimeError(message["error"]["message"])
        raise RuntimeError("vmtool has ended")

    def sh(self, command: str) -> str:
        result, output = self.call("exec", {"command": f"set -e; {command}"})
        if result["exitCode"] != 0:
            raise RuntimeError(f"{command}: {output}")
        return output

    def requests(self) -> Counter[str]:
        return Counter(self.call("unstable/requestCounts", {})[0])

    def exits(self) -> Counter[str]:
        return Counter(self.call("unstable/exitCounts", {})[0])

    def processes(self) -> dict[str, int]:
        """By their roles."""
        pids = family_of(self.process.pid)
        return {"qemu" if "-accel" in words_of(pid) else words_of(pid)[1].strip("_"): pid for pid in pids}

    def emulator_option(self, name: str) -> str | None:
        """What vmtool gave its QEMU for an option, so that a peer can have the same."""
        pid = self.processes().get("qemu")
        return pid and words_of(pid)[words_of(pid).index(name) + 1]

    def stop(self) -> None:
        self.process.communicate()


def bare_machine(like: Vmtool, kernel: Path, initrd: Path) -> list[str]:
    """QEMU with no device. It uses KVM only where vmtool has found that usable."""
    machine = like.machine
    return [
        "qemu-system-x86_64", "-accel", "kvm" if machine.name == "kvm" else "tcg", "-smp", str(machine.cpus), "-m", str(machine.memory_mib),
        "-cpu", like.emulator_option("-cpu") or "host", "-M", "microvm,acpi=on,firmware=qboot.rom", "-nodefaults", "-no-reboot", "-display", "none",
        "-kernel", str(kernel / "vmlinux"), "-initrd", str(initrd), "-append", like.sh("cat /proc/cmdline").strip(),
    ]


class Qemu(Guest):
    """It shares the folders of `work` that are named after virtiofsd's cache modes."""

    def __init__(self, work: Path, kernel: Path, like: Vmtool) -> None:
        shares = {"usr": (Path("/usr"), "always")} | {mode: (work / mode, mode) for mode in VIRTIOFSD_MODES}
        self.daemons = [self.start_daemon(work / f"{tag}.sock", *share) for tag, share in shares.items()]
        disk = work / "disk"
        subprocess.run(["/sbin/mke2fs", "-qF", "-text4", "-O^has_journal,^metadata_csum", disk, "32G"], check=True, stdout=subprocess.DEVNULL)
        command = [
            *bare_machine(like, kernel, self.make_initrd(work / "initrd", kernel)), "-serial", f"file:{work}/console",
            "-M", "memory-backend=ram", "-object", f"memory-backend-memfd,id=ram,size={like.machine.memory_mib}M,share=on",
            "-global", "virtio-mmio.force-legacy=false",
            "-drive", f"id=disk,file={disk},format=raw,if=none,cache=unsafe", "-device", "virtio-blk-device,drive=disk",
            "-netdev", "user,id=link,ipv6=off", "-device", "virtio-net-device,netdev=link",
            "-chardev", "stdio,id=commands", "-device", "virtio-serial-device", "-device", "virtconsole,chardev=commands",
        ]
        for tag in shares:
            command += ["-chardev", f"socket,id={tag},path={work}/{tag}.sock"]
            command += ["-device", f"vhost-user-fs-device,queue-size=1024,tag={tag},chardev={tag}"]
        self.process = start(command, stderr=(work / "qemu.log").open("w"))
        self.read_until_done("boot")

    @staticmethod
    def start_daemon(socket: Path, folder: Path, mode: str) -> subprocess.Popen[bytes]:
        if Path("/usr/libexec/virtiofsd").exists():
            command = ["/usr/libexec/virtiofsd", f"--shared-dir={folder}", f"--cache={mode}", "--sandbox=chroot"]
        else:
            # It insists on a pid file in /var/run.
            command = ["sh", "-ec", 'mount -t tmpfs run /run; exec "$@"', "sh", "/usr/lib/qemu/virtiofsd"]
            command += ["-o", f"source={folder},cache={mode},sandbox=chroot,log_level=err"]
        # It wants to be root, which a user namespace lets it believe.
        daemon = subprocess.Popen(["unshare", "--map-root-user", "--mount", *command, f"--socket-path={socket}"])
        while not socket.exists():
            if daemon.poll() is not None:
                raise RuntimeError("virtiofsd did not start")
            time.sleep(0.05)
        return daemon

    @staticmethod
    def make_initrd(folder: Path, kernel: Path) -> Path:
        modules = json.loads((kernel / "kernel.json").read_text())["modules"]
        (folder / "bin").mkdir(parents=True)
        shutil.copy("/bin/busybox", folder / "bin")
        shutil.copy(Path(__file__).with_name("peer-init"), folder / "init")
        for module in modules:
            shutil.copy(kernel / module, folder)
        (folder / "modules").write_text("".join(f"{module}\n" for module in modules))
        subprocess.run("find . | cpio --quiet -oH newc > ../initrd.cpio", shell=True, check=True, cwd=folder)
        return folder.with_suffix(".cpio")

    def read_until_done(self, command: str) -> str:
        output = ""
        for line in self.process.stdout:
            if line.strip() == "@done 0":
                return output
            output += line
            if line.startswith("@done"):
                break
        raise RuntimeError(f"{command}: {output}")

    def sh(self, command: str) -> str:
        print(command, file=self.process.stdin)
        return self.read_until_done(command)

    def stop(self) -> None:
        for process in [*self.daemons, self.process]:
            process.kill()
        for process in [*self.daemons, self.process]:
            process.wait()


class Microsandbox(Guest):
    """Its root is a folder with copies of the host's programs, so it runs the same ones as vmtool, and needs no registry."""

    PROGRAMS = ("bash", "cp", "grep", "mkdir", "mv", "rm", "sync", "tar", "true")
    NAME = "bench"

    def __init__(self, program: Path, work: Path, workspace: Path, machine: Machine) -> None:
        # It opens /dev/kvm without a check, and software KVM can crash the host.
        if machine.name != "kvm":
            raise RuntimeError("microsandbox may run only where vmtool has found KVM usable")
        self.program, self.env = program, os.environ | {"MSB_HOME": str(work / "msb")}
        root = self.make_root(work / "msb-root")
        self.options = ["-q", "-c", str(machine.cpus), "-m", f"{machine.memory_mib}M", "-v", f"{workspace}:/workspace", str(root)]
        self.is_running = False

    def make_root(self, root: Path) -> Path:
        programs = [shutil.which(name, path="/usr/bin:/bin") for name in self.PROGRAMS]
        libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
        for file in {*programs, *libraries}:
            copy = root / file.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        for folder in ("dev", "etc", "proc", "root", "sys", "tmp", "workspace"):
            (root / folder).mkdir()
        (root / "etc/passwd").write_text("root:x:0:0::/root:/usr/bin/bash\n")
        (root / "etc/group").write_text("root:x:0:\n")
        return root

    def msb(self, *arguments: str) -> str:
        return subprocess.check_output([self.program, *arguments], env=self.env, stdin=subprocess.DEVNULL, text=True)

    def run_true(self) -> None:
        """Starts a VM of its own."""
        self.msb("run", *self.options, "--", "true")

    def sh(self, command: str) -> str:
        if not self.is_running:
            # The workloads' inputs are in /tmp, and reading them must not go through its file server.
            self.msb("create", "--name", self.NAME, "--tmpfs", "/tmp", *self.options)
            self.is_running = True
        return self.msb("exec", "-q", "-w", "/workspace", self.NAME, "--", "bash", "-ec", command)

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self.msb("rm", "-q", "--force", self.NAME)
