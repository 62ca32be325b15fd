"""A `vmtool serve` that many threads can call, and what its processes hold."""

import contextlib
import itertools
import json
import os
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

# Anything slower has hung, even under emulation on a crowded host.
PATIENCE = 300


class CallFailed(Exception):
    pass


class Session:
    def __init__(self, workspace: Path, options: list[str]) -> None:
        workspace.mkdir(exist_ok=True)
        self.workspace = workspace
        command = [os.environ["VMTOOL_BIN"], "serve", f"--workspace={workspace}", *options]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.ids = itertools.count()
        self.lock = threading.Lock()
        self.waiting: dict[int, Future[Any]] | None = {}
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        with open(self.process.stdout.fileno(), "rb", closefd=False) as output:
            for message in (json.loads(line) for line in output if line.endswith(b"\n")):
                if "result" in message:
                    self.waiting.pop(message["id"]).set_result(message["result"])
                elif "error" in message:
                    self.waiting.pop(message["id"]).set_exception(CallFailed(message["error"]["message"]))
        with self.lock:
            unanswered, self.waiting = self.waiting, None
        for answer in unanswered.values():
            answer.set_exception(CallFailed("vmtool has ended"))

    def begin(self, method: str, **params: Any) -> tuple[int, Future[Any]]:
        number, answer = next(self.ids), Future[Any]()
        with self.lock:
            if self.waiting is None:
                raise CallFailed("vmtool has ended")
            self.waiting[number] = answer
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.write(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode() + b"\n")
        return number, answer

    def call(self, method: str, **params: Any) -> Any:
        return self.begin(method, **params)[1].result(PATIENCE)

    def text(self, tool: str, **params: Any) -> str:
        result = self.call(tool, **params)
        assert not result["isError"], (tool, params, result)
        return result["content"][0]["text"]

    def pids(self) -> list[int]:
        pids = [self.process.pid]
        for pid in pids:
            with contextlib.suppress(OSError):
                pids += [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]
        return pids

    def holdings(self) -> dict[str, int]:
        """Memory is in KiB, and without the guest's own."""
        guest = self.text("bash", command="cat /proc/sys/fs/file-nr; ls -d /proc/[0-9]* | wc -l; find /sys/fs/cgroup -type d | wc -l").split()
        held = {"guest's open files": int(guest[0]), "guest's processes": int(guest[3]), "guest's cgroups": int(guest[4])}
        for pid in self.pids():
            role = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1].strip("_").replace("-accel", "qemu")
            # The egress process is closed even to its own user.
            with contextlib.suppress(PermissionError):
                held[f"{role}'s descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
                held[f"{role}'s memory"] = own_memory(pid)
        return held

    def stop(self) -> int:
        self.process.stdin.close()
        return self.process.wait(PATIENCE)


def own_memory(pid: int) -> int:
    """Anonymous memory outside the mappings that are as large as a guest's RAM or an emulator's code buffer."""
    total = size = 0
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        name, amount = line.split()[:2]
        if name == "Size:":
            size = int(amount)
        elif name == "Anonymous:" and size < 256 << 10:
            total += int(amount)
    return total
