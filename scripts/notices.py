"""Prints the licence of each crate that goes into the binary or its agent, with the texts that the crates carry."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

TARGET = "x86_64-unknown-linux-gnu"


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


tree = cargo("tree", "-p", "vmtool", "-p", "vmtool-guest-agent", "--target", TARGET, "--edges", "normal", "--prefix", "none")
used = {tuple(line.split()[:2]) for line in tree.splitlines()}
crates_by_text: dict[str, list[str]] = defaultdict(list)
print("vmtool is built from these crates. Its agent is linked statically with the build machine's C library (glibc: LGPL-2.1-or-later).\n")
for crate in json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", TARGET))["packages"]:
    if crate["source"] and (crate["name"], f"v{crate['version']}") in used:
        print(f"{crate['name']} {crate['version']}: {crate['license']}")
        for file in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.upper().startswith(("LICENSE", "LICENCE", "COPYING", "NOTICE")):
                crates_by_text[file.read_text(errors="replace").strip()].append(crate["name"])
for text, names in crates_by_text.items():
    print(f"\n\n===== {', '.join(names)} =====\n\n{text}")
