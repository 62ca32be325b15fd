"""Many calls, starts, VMs and kills. Every wait has a deadline, so it ends."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from session import PATIENCE, CallFailed, Session

IN_FLIGHT = 16
VMS_AT_ONCE = 8
# How much more may be held after the last call than after the first fifth.
SLACK = {"memory": 2 << 10, "descriptors": 32, "files": 64, "processes": 16, "cgroups": 16}


def in_parallel(threads: int, count: int, work: Callable[[int], None]) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(count)))


def mixed_calls(session: Session, name: str, count: int, chance: random.Random) -> None:
    """One file, changed from both sides, and checked on both after each call."""
    file, content = session.workspace / name / "file", "start\n"
    session.text("write", path=f"{name}/file", content=content)
    for _ in range(count - 1):
        word = f"w{chance.getrandbits(48):012x}\n"
        match chance.choice(["write", "edit", "append", "replace", "host", "read", "grep", "find", "ls", "cancel"]):
            case "write":
                session.text("write", path=f"{name}/file", content=(content := word))
            case "edit":
                old = content.splitlines(keepends=True)[0]
                session.text("edit", path=f"{name}/file", edits=[{"oldText": old, "newText": word}])
                content = content.replace(old, word)
            case "append":
                session.text("bash", command=f"echo {word.strip()} >> {name}/file")
                content += word
            case "replace":
                assert session.call("exec", command=f"cd {name}; echo {word.strip()} > new; mv new file")["exitCode"] == 0
                content = word
            case "host":
                file.write_text(content := word)
                assert session.text("read", path=f"{name}/file") == content, "a stale read"
            case "read":
                assert session.text("read", path=f"{name}/file") == content, "a stale read"
            case "grep":
                assert session.text("grep", pattern=content.split()[-1], path=name).startswith("file:")
            case "find":
                assert session.text("find", pattern="fi*", path=name) == "file"
            case "ls":
                assert session.text("ls", path=name) == "file"
            case "cancel":
                number, answer = session.begin("exec", command="sleep 999")
                time.sleep(chance.random() / 5)
                session.call("cancel", id=number)
                assert answer.result(PATIENCE)["aborted"]
        assert file.read_text() == content, "a lost write"


def assert_gone(pids: list[int]) -> None:
    def is_alive(pid: int) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
        return False

    deadline = time.monotonic() + 30
    while orphans := list(filter(is_alive, pids)):
        assert time.monotonic() < deadline, f"orphans: {orphans}"
        time.sleep(0.05)


def stop(session: Session) -> None:
    pids = session.pids()
    assert session.stop() == 0
    assert_gone(pids)


class Soak:
    def __init__(self, work: Path, options: argparse.Namespace) -> None:
        self.work, self.options = work, options

    def start(self, name: str) -> Session:
        return Session(self.work / name, [f"--backend={self.options.backend}", "--memory=1G"])

    def chance(self, *keys: object) -> random.Random:
        return random.Random(str((self.options.seed, keys)))

    def calls(self, count: int) -> str:
        session, held = self.start("calls"), []
        for part in (count // 5, count - count // 5):
            each = -(-part // IN_FLIGHT)
            in_parallel(IN_FLIGHT, IN_FLIGHT, lambda index, part=part, each=each: mixed_calls(session, f"{index}", each, self.chance(part, index)))
            held.append(session.holdings())
        stop(session)
        summary = ", ".join(f"{name} {before} -> {held[1][name]}" for name, before in held[0].items())
        assert all(held[1][name] - before <= SLACK[name.split()[-1]] for name, before in held[0].items()), f"growth: {summary}"
        return summary

    def starts(self, count: int) -> str:
        def once(index: int) -> None:
            session = self.start("starts")
            session.text("bash", command=f"echo {index} > {index}")
            stop(session)
            assert (session.workspace / f"{index}").read_text() == f"{index}\n", "a lost write"

        in_parallel(2, count, once)
        return "two at a time, in one workspace"

    def vms(self, count: int) -> str:
        sessions = [self.start("vms") for _ in range(count)]
        in_parallel(count, count, lambda index: mixed_calls(sessions[index], f"{index}", 50, self.chance("vms", index)))
        in_parallel(count, count, lambda index: stop(sessions[index]))
        return "50 calls each, in one workspace"

    def kills(self, count: int) -> str:
        booted, answered = self.start("timing"), []
        begin = time.monotonic()
        booted.call("info")
        boot_time = time.monotonic() - begin
        stop(booted)
        in_parallel(2, count, lambda index: answered.append(self.kill_one(index, boot_time)))
        return f"{sum(map(bool, answered))} of them after the boot; {sum(answered)} answered writes were all there, and were undone"

    def kill_one(self, index: int, boot_time: float) -> int:
        """Kills one of a session's processes, during its boot or its calls."""
        session, chance, answered = self.start(f"kill{index}"), self.chance("kill", index), []

        def write_on() -> None:
            with contextlib.suppress(CallFailed):
                while not victims:
                    name = f"{len(answered)}"
                    method, params = ("write", {"path": name, "content": name}) if len(answered) % 2 else ("bash", {"command": f"printf {name} > {name}"})
                    if session.call(method, **params)["isError"]:
                        return
                    answered.append(name)

        victims: list[int] = []
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(write_on)
            time.sleep(chance.uniform(0, 2 * boot_time))
            pids = session.pids()
            victims.append(chance.choice(pids))
            with contextlib.suppress(ProcessLookupError):
                os.kill(victims[0], signal.SIGKILL)
            writing.result(PATIENCE)
        pids += session.pids()
        assert session.stop() in (0, -signal.SIGKILL)
        assert_gone(pids)
        assert all((session.workspace / name).read_text() == name for name in answered), "a lost write"
        if answered:
            undo = [os.environ["VMTOOL_BIN"], "undo", "--yes", "--to", "1"]
            subprocess.run(undo, cwd=session.workspace, check=True, stdout=subprocess.DEVNULL, timeout=PATIENCE)
            assert not os.listdir(session.workspace), "the undo has left files"
        return len(answered)


def main() -> None:
    counts = {"calls": 10_000, "starts": 200, "vms": VMS_AT_ONCE, "kills": 100}
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__, allow_abbrev=False)
    for name, count in counts.items():
        parser.add_argument(f"--{name}", type=int, default=count, metavar="N", help=f"default: {count}; 0 leaves them out")
    parser.add_argument("--backend", choices=("auto", "kvm", "qemu"), default="auto")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--rig", action="store_const", dest="backend", const="kvm", help="run on the kvm machine inside an emulated one")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        work = Path(folder)
        for variable, name in {"XDG_STATE_HOME": "state", "XDG_RUNTIME_DIR": "run", "TMPDIR": "tmp"}.items():
            (work / name).mkdir()
            os.environ[variable] = str(work / name)
        soak = Soak(work, options)
        for name in filter(lambda name: getattr(options, name), counts):
            begin = time.monotonic()
            remark = getattr(soak, name)(getattr(options, name))
            print(f"{getattr(options, name)} {name} in {time.monotonic() - begin:.0f} s: {remark}", flush=True)
        left = [path for name in ("run", "tmp") for path in (work / name).rglob("*") if not path.is_dir()]
        assert not left, f"left behind: {left}"


if __name__ == "__main__":
    main()
