"""Times how soon a running command sees what the host changes."""

import statistics
import threading
import time
from pathlib import Path

from guests import Vmtool
from measuring import ms, table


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


def delays(ours: Vmtool, rounds: int) -> str:
    files = sorted((ours.workspace / "repository").glob("part*/**/*.c"))
    rows = []
    for count in (0, 100, 1000):
        samples = [seconds_until_seen(ours, ours.workspace, files[:count]) * 1000 for _ in range(rounds)]
        rows.append([f"{count:,} files" if count else "One file", ms(statistics.median(samples)), ms(max(samples))])
    return table(["The host changes", "Median", "Worst"], rows)
