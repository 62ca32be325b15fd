"""Takes samples in turns, and formats them as Markdown tables."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")


def in_turns(keys: Iterable[Key], rounds: int) -> list[Key]:
    """Repeats the keys, and reverses their order in every other round, so that a noisy moment falls on all alike."""
    forwards = list(keys)
    return [key for turn in range(rounds) for key in forwards[:: -1 if turn % 2 else 1]]


def medians(samplers: Mapping[Key, Callable[[], float]], rounds: int, warm_up: bool = True) -> dict[Key, float]:
    """With `warm_up`, an extra first round only fills the caches."""
    samples: dict[Key, list[float]] = {key: [] for key in samplers}
    for key in in_turns(samplers, rounds + warm_up):
        samples[key].append(samplers[key]())
    return {key: statistics.median(values[warm_up:]) for key, values in samples.items()}


def time_command(command: Sequence[str | Path], folder: Path, env: Mapping[str, str] | None = None) -> float:
    """Returns milliseconds."""
    begin = time.monotonic()
    subprocess.run(command, cwd=folder, env=env, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return (time.monotonic() - begin) * 1000


def ms(milliseconds: float) -> str:
    return f"{milliseconds:,.{2 if milliseconds < 10 else 1 if milliseconds < 100 else 0}f} ms"


def compared(name: str, baseline: float, ours: float) -> list[str]:
    """Returns a row with both times and their ratio."""
    return [name, ms(baseline), ms(ours), f"{ours / baseline:.2f}x"]


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
