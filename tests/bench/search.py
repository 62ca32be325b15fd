"""The grep and find tools on the share, against ripgrep and fd on the same guest's own disk."""

import statistics
import time

from guests import Vmtool

SEARCHES = {"grep": ("needle", "rg --hidden --line-number needle"), "find": ("77.c", "fd --hidden --glob 77.c")}


def table(guest: Vmtool, rounds: int) -> str:
    rows = ["| Warm search | On the guest's disk | The tool, with its round trip | Ratio |", "|---" * 4 + "|"]
    for tool, (pattern, command) in SEARCHES.items():
        theirs, ours = [], []
        for _ in range(rounds + 1):
            timed = f"cd /tmp/repository; s=${{EPOCHREALTIME/./}}; {command} . >/dev/null; echo $((${{EPOCHREALTIME/./}} - s))"
            theirs.append(int(guest.sh(timed)) / 1000)
            begin = time.monotonic()
            found = guest.call(tool, {"pattern": pattern, "path": "repository"})[0]["content"][0]["text"]
            ours.append((time.monotonic() - begin) * 1000)
            if ".c" not in found:
                raise RuntimeError(found)
        # The first round warms the caches.
        baseline, median = statistics.median(theirs[1:]), statistics.median(ours[1:])
        rows.append(f"| {tool} | {baseline:.0f} ms | {median:.0f} ms | {median / baseline:.2f}x |")
    return "\n".join(rows)
