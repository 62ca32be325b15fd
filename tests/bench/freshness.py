"""Times how soon a running command sees what the host changes."""

import statistics
import threading
import time
from pathlib import Path

from guests import Vmtool

SAMPLES = 7


def seconds_until_seen(ours: Vmtool, workspace: Path, replaced: list[Path]) -> float:
    """Replaces files as a checkout does, and then writes to the one that the guest waits for."""
    flag, ready = workspace / "zz-flag", workspace / "ready"
    flag.write_text("")
    ready.unlink(missing_ok=True)
    script = "git -C repository status >/dev/null; : > ready; until [ -s zz-flag ]; do sleep .01; done"
    waiter = threading.Thread(target=ours.sh, args=(script,))
    waiter.start()
    while waiter.is_alive() and not ready.exists():
        time.sleep(0.013)
    for file in replaced:
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content)
    start = time.monotonic()
    flag.write_text("go")
    waiter.join()
    return time.monotonic() - start


def table(ours: Vmtool, workspace: Path) -> str:
    files = sorted((workspace / "repository").glob("part*/**/*.c"))
    rows = ["| The host changes | A running command has seen all after | At worst |", "|---|---|---|"]
    for count in (0, 100, 1000):
        samples = [seconds_until_seen(ours, workspace, files[:count]) * 1000 for _ in range(SAMPLES)]
        what = f"{count} files" if count else "one file"
        rows.append(f"| {what} | {statistics.median(samples):.0f} ms | {max(samples):.0f} ms |")
    return "\n".join(rows)
