"""What a user of Pi waits for, with the extension and without."""

import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

from guests import Vmtool, start

SOURCE = Path(os.environ["VMTOOL_TEST_SOURCE"])
STARTS_PER_ROUND = 3
CALLS_PER_ROUND = 10
TIME_BASH = "s=${EPOCHREALTIME/./}; bash -c true; echo $((${EPOCHREALTIME/./} - s))"
CALLS = {
    "write": {"path": "note", "content": "one\n" * 50 + "two\n"},
    "edit": {"path": "note", "edits": [{"oldText": "two", "newText": "three"}]},
    "read": {"path": "note"},
    "ls": {},
    "bash": {"command": "true"},
}


class Pi:
    def __init__(self, folder: Path, serve_options: list[str] | None) -> None:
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
        self.call("start", program=os.environ["PI_BIN"], args=arguments + (["-e", str(SOURCE / "extension")] if serve_options else []))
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


def table(work: Path, guest: Vmtool, options: list[str], rounds: int) -> str:
    kinds = {"native": None, "vmtool": options}
    samples: dict[tuple[str, str], list[float]] = {(kind, name): [] for kind in kinds for name in ("start", *CALLS)}
    # The first start fills Pi's caches.
    for turn in range(rounds * STARTS_PER_ROUND + 1):
        for kind, serve_options in kinds.items():
            pi = Pi(work / kind, serve_options)
            samples[kind, "start"] += [pi.start_time] if turn else []
            pi.stop()
    running = {kind: Pi(work / kind, serve_options) for kind, serve_options in kinds.items()}
    bash_starts = []
    for _ in range(rounds * CALLS_PER_ROUND):
        bash_starts.append(int(guest.sh(TIME_BASH)) / 1000)
        for tool in CALLS:
            for kind, pi in running.items():
                samples[kind, tool].append(pi.time(tool))
    for pi in running.values():
        pi.stop()

    median = {key: statistics.median(times) for key, times in samples.items()}
    bash_start = statistics.median(bash_starts)
    rows = ["| Through Pi | Baseline | vmtool | Ratio |", "|---" * 4 + "|"]
    for name in ("start", *CALLS):
        native, ours = median["native", name], median["vmtool", name]
        extra = bash_start if name == "bash" else 0
        baseline = f"{native:.1f} ms" + (f" + {extra:.1f} ms to start bash in the guest" if extra else "")
        rows.append(f"| {'until it takes input' if name == 'start' else name} | {baseline} | {ours:.1f} ms | {ours / (native + extra):.2f}x |")
    return "\n".join(rows)
