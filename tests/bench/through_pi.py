"""What a user of Pi waits for, with the extension and without."""

import json
import os
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from guests import Vmtool, start
from measuring import compared, medians, ms, table

SOURCE = Path(os.environ["VMTOOL_TEST_SOURCE"])
STARTS_PER_ROUND = 2
CALLS_PER_ROUND = 30
TIME_BASH = "s=${EPOCHREALTIME/./}; bash -c true; echo $((${EPOCHREALTIME/./} - s))"
CALLS = {
    "write": {"path": "note", "content": "one\n" * 50 + "two\n"},
    "edit": {"path": "note", "edits": [{"oldText": "two", "newText": "three"}]},
    "read": {"path": "note"},
    "ls": {},
    "ping": {},
    "bash": {"command": "true"},
}


class Pi:
    def __init__(self, folder: Path, serve_options: list[str], extension: str | None) -> None:
        settings = {"defaultProvider": "mock", "defaultModel": "mock", "compaction": {"enabled": False}, "cacheWarming": "off", "enableAnalytics": False}
        for name in ("home/.pi/agent", "project"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "home/.pi/agent/settings.json").write_text(json.dumps(settings))
        self.times = folder / "times"
        own = {"HOME": folder / "home", "PI_OFFLINE": 1, "STOPWATCH": self.times, "VMTOOL_SERVE_ARGS": json.dumps(serve_options)}
        env = os.environ | {name: str(value) for name, value in own.items()}
        self.driver = start(["node", str(SOURCE / "tests/pi/drive.mjs")], cwd=folder / "project", env=env)
        self.call("queue", calls=[])
        arguments = ["--no-session", "--tools", ",".join(CALLS), "-e", str(SOURCE / "tests/bench/stopwatch.mjs")]
        begin = time.monotonic()
        self.call("start", program=os.environ["PI_BIN"], args=arguments + (["-e", str(SOURCE / extension)] if extension else []))
        self.start_time = (time.monotonic() - begin) * 1000

    def call(self, method: str, **params: Any) -> Any:
        print(json.dumps({"id": 1, "method": method, "params": params}), file=self.driver.stdin)
        answer = json.loads(self.driver.stdout.readline())
        if "error" in answer:
            raise RuntimeError(answer["error"]["message"])
        return answer["result"]

    def time(self, tool: str) -> float:
        if (result := self.call("step", tool=tool, args=CALLS[tool]))["isError"]:
            raise RuntimeError(result["text"])
        return float(self.times.read_text().split()[-1])

    def stop(self) -> None:
        self.call("quit")
        self.driver.communicate()


def start_time(folder: Path, options: list[str], extension: str | None) -> float:
    pi = Pi(folder, options, extension)
    pi.stop()
    return pi.start_time


def starts(work: Path, options: list[str], rounds: int) -> str:
    extensions = {"native": None, "vmtool": "extension"}
    samplers = {kind: partial(start_time, work / kind, options, extension) for kind, extension in extensions.items()}
    times = medians(samplers, rounds * STARTS_PER_ROUND).values()
    return table(["Pi's start", "Native", "vmtool", "Ratio"], [compared("Until it accepts input", *times)])


def calls(work: Path, guest: Vmtool, rounds: int) -> str:
    """`guest` is another VM like Pi's, in which the start of bash is timed."""
    extensions = {"native": None, "vmtool": "tests/bench/ping.mjs"}
    running = {kind: Pi(work / kind, guest.machine.options(), extension) for kind, extension in extensions.items()}
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds * CALLS_PER_ROUND):
        samples["guest", "bash"].append(int(guest.sh(TIME_BASH)) / 1000)
        for tool in CALLS:
            # Native Pi has no ping, so it lists a folder in its turn. Every call of vmtool then follows one of its.
            samples["native", tool].append(running["native"].time("ls" if tool == "ping" else tool))
            samples["vmtool", tool].append(running["vmtool"].time(tool))
    for pi in running.values():
        pi.stop()

    median = {key: statistics.median(times) for key, times in samples.items()}
    empty = median["vmtool", "ping"]
    rows = [["An empty round trip to the guest", "-", ms(empty), "-", "1.00x"]]
    for tool in ("read", "ls", "write", "edit"):
        rows.append([*compared(f"`{tool}`", median["native", tool], median["vmtool", tool]), f"{median['vmtool', tool] / empty:.2f}x"])
    native, in_guest, ours = (median[kind, "bash"] for kind in ("native", "guest", "vmtool"))
    rows.append(["`bash true`", f"{ms(native)}, plus {ms(in_guest)} to start bash in the guest", ms(ours), f"{ours / (native + in_guest):.2f}x", "-"])
    return table(["A call through Pi", "Native", "vmtool", "Over native", "Over the empty round trip"], rows)
