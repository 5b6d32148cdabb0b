"""What the parts of the benchmark share: running a contender, and printing the results."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WARM_UP_STEPS = 3

Report = dict[str, Any]


@dataclass
class Runs:
    """One contender's reports on one piece of work, a report for each round."""

    reports: list[Report] = field(default_factory=list)

    def median(self, key: str = "step_ms") -> float:
        return statistics.median(float(report[key]) for report in self.reports)

    def step(self, decimals: int = 1) -> str:
        times = [report["step_ms"] for report in self.reports]
        spread = f" ({min(times):.{decimals}f}-{max(times):.{decimals}f})" if len(times) > 1 else ""
        return f"{self.median():.{decimals}f}{spread}"

    def speedup(self, other: "Runs", target: float | None = None) -> str:
        """How much faster these runs are than `other`, and whether that misses the target."""
        ratio = other.median() / self.median()
        return f"{ratio:.2f}x" + (f" (under {target:g}x)" if target is not None and ratio < target else "")


def threads_per_rank(ranks: int = 1) -> int:
    return max(len(os.sched_getaffinity(0)) // ranks, 1)


def median_step_ms(step: Callable[[], object], steps: int, milliseconds: float = 0) -> float:
    """Times at least `steps` steps, and goes on until they have taken `milliseconds`."""
    for _ in range(WARM_UP_STEPS):
        step()
    times: list[float] = []
    while len(times) < steps or milliseconds > 0:
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
        milliseconds -= times[-1]
    return statistics.median(times)


def sluice_bench(job: Path, settings: dict[str, object], *options: str) -> list[str]:
    command = [str(ROOT / "sluice"), "bench", str(job), *options]
    return command + [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def measure(command: list[str]) -> Report:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}{' '.join(command)} exited with status {result.returncode}")
    report: Report = json.loads(result.stdout.splitlines()[-1])
    return report


def revision() -> str:
    if (ROOT / "REVISION").exists():  # In the archive that tools/gpu_check makes.
        return (ROOT / "REVISION").read_text().strip()
    git = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    return subprocess.run(git, capture_output=True, text=True, check=False).stdout.strip() or "(no revision)"


def hardware(gpu: str | None) -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    vectors = next((name for name in ("avx512f", "avx2") if name in fields["flags"].split()), "sse2")
    return gpu or f"{fields['model name']} (family {fields['cpu family']}, {vectors})"


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
