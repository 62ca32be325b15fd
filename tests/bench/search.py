"""The grep and find tools on the share, against ripgrep and fd on the same guest's own disk."""

import statistics
import time

from guests import Vmtool
from measuring import compared, table

SEARCHES = {"grep": ("needle", "rg --hidden --line-number needle"), "find": ("77.c", "fd --hidden --glob 77.c")}


def tools(guest: Vmtool, rounds: int) -> str:
    rows = []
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
        rows.append(compared(f"`{tool}`", statistics.median(theirs[1:]), statistics.median(ours[1:])))
    return table(["Warm search", "`rg` or `fd` on the guest's own disk", "The tool on the share", "Ratio"], rows)
