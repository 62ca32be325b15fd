"""The two VMs of the benchmark: vmtool's, and plain QEMU with virtiofsd and its user networking, on the same kernel and processors."""

import base64
import json
import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

MEMORY_MIB = 4096
VIRTIOFSD_MODES = ("auto", "always")


def start(command: list[str], **options: Any) -> subprocess.Popen[str]:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, **options)


def words_of(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")


class Vmtool:
    def __init__(self, workspace: Path, backend: str, cpus: int, more_options: list[str]) -> None:
        self.cpus = cpus
        options = [f"--workspace={workspace}", f"--backend={backend}", f"--cpus={cpus}", f"--memory={MEMORY_MIB}"]
        self.process = start([os.environ["VMTOOL_BIN"], "serve", "--root", *options, *more_options])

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

    def processes(self) -> dict[str, int]:
        """By their roles."""
        pids = [self.process.pid]
        for pid in pids:
            pids += [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]
        return {"qemu" if words_of(pid)[1] == "-accel" else words_of(pid)[1].strip("_"): pid for pid in pids}

    def emulator_option(self, name: str) -> str | None:
        """What vmtool gave its QEMU for an option, so that a peer can have the same."""
        pid = self.processes().get("qemu")
        return pid and words_of(pid)[words_of(pid).index(name) + 1]

    def stop(self) -> None:
        self.process.communicate()


def bare_machine(like: Vmtool, machine: str, kernel: Path, initrd: Path) -> list[str]:
    """QEMU with no device. It uses KVM only where vmtool has found that usable."""
    return [
        "qemu-system-x86_64", "-accel", "kvm" if machine == "kvm" else "tcg", "-smp", str(like.cpus), "-m", str(MEMORY_MIB),
        "-cpu", like.emulator_option("-cpu") or "host", "-M", "microvm,acpi=on", "-nodefaults", "-no-reboot", "-display", "none",
        "-kernel", str(kernel / "vmlinux"), "-initrd", str(initrd), "-append", like.emulator_option("-append") or like.sh("cat /proc/cmdline").strip(),
    ]


class Peer:
    def __init__(self, work: Path, kernel: Path, like: Vmtool, machine: str) -> None:
        shares = {"usr": (Path("/usr"), "always")} | {mode: (work / mode, mode) for mode in VIRTIOFSD_MODES}
        self.daemons = [self.start_daemon(work / f"{tag}.sock", *share) for tag, share in shares.items()]
        disk = work / "disk"
        subprocess.run(["/sbin/mke2fs", "-qF", "-text4", "-O^has_journal,^metadata_csum", disk, "32G"], check=True, stdout=subprocess.DEVNULL)
        command = [
            *bare_machine(like, machine, kernel, self.make_initrd(work / "initrd", kernel)), "-serial", f"file:{work}/console",
            "-M", "memory-backend=ram", "-object", f"memory-backend-memfd,id=ram,size={MEMORY_MIB}M,share=on",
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
