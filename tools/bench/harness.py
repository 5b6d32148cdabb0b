"""What the parts of the benchmark share: running a contender, and printing the results."""

import json
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PEERS_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sluice-peers"
# A built bazel-bin/tools/cli/sluice, to use in place of ./sluice, which builds on demand.
BINARY = os.environ.get("SLUICE_BINARY")
SLUICE = BINARY or str(ROOT / "sluice")
WARM_UP_STEPS = 3

Report = dict[str, Any]


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def with_range(middle: float, values: list[float], decimals: int, unit: str = "") -> str:
    spread = f" ({min(values):.{decimals}f}-{max(values):.{decimals}f})" if len(values) > 1 else ""
    return f"{middle:.{decimals}f}{unit}{spread}"


@dataclass
class Ratio:
    """A ratio of two contenders' times, taken within each round."""

    rounds: list[float]

    def median(self) -> float:
        """Of the logarithms, so that it does not matter which of the two is on top."""
        return math.exp(statistics.median(map(math.log, self.rounds)))

    def __str__(self) -> str:
        return with_range(self.median(), self.rounds, 2, "x")


@dataclass
class Runs:
    """One contender's reports on one piece of work, a report for each round."""

    reports: list[Report] = field(default_factory=list)

    def values(self, key: str = "step_ms") -> list[float]:
        return [float(report[key]) for report in self.reports]

    def median(self, key: str = "step_ms") -> float:
        return statistics.median(self.values(key))

    def step(self, decimals: int = 1) -> str:
        return with_range(self.median(), self.values(), decimals)

    def over(self, other: "Runs", key: str = "step_ms") -> Ratio:
        """These times over the other's times, or over another figure of its reports."""
        return Ratio([ours / theirs for ours, theirs in zip(self.values(), other.values(key), strict=True)])

    def speedup(self, other: "Runs", target: float | None = None) -> str:
        """How much faster these runs are than `other`, and whether that misses the target."""
        ratio = other.over(self)
        return f"{ratio}, under {target:g}x" if target is not None and ratio.median() < target else str(ratio)


@dataclass
class Headline:
    """A row of the table that sums up the parts."""

    work: str
    peer: str
    ratio: float
    target: float

    def cells(self) -> list[str]:
        return [self.work, self.peer, f"{self.ratio:.2f}x", f"{self.target:g}x"]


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
    command = [SLUICE, "bench", str(job), *options]
    return command + [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def program(name: str, *arguments: object) -> list[str]:
    """The command for one of this folder's Bazel targets."""
    target = Path(BINARY).parent.parent / "bench" / name if BINARY else f"//tools/bench:{name}"
    return [SLUICE, "launch", "--", str(target), *map(str, arguments)]


def script(name: str, *arguments: object, environment: str = "") -> list[str]:
    """The command for one of this folder's Python scripts. `environment` is a flag of tools/pytorch."""
    python = [str(ROOT / "tools/pytorch"), environment] if environment else [sys.executable]
    return [*python, "-B", str(HERE / name), *map(str, arguments)]


def output_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{result.stderr}{' '.join(command)} exited with status {result.returncode}")
    return result.stdout


def measure(command: list[str]) -> Report:
    """The command's last line, with its time from start to end, and that of all its processes."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    report: Report = json.loads(output_of(command).splitlines()[-1])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return report | {"total_ms": 1e3 * (time.perf_counter() - start), "total_cpu_ms": 1e3 * seconds}


def exported_job(model: str, batch: int, folder: Path, *options: str) -> Path:
    """A job that runs the model's .onnx file, which lies beside it with a batch. It is exported only once."""
    job = folder / f"{model}-{batch}.yaml"
    if not job.exists():
        print(f"exporting {model} to {folder}", file=sys.stderr)
        output_of(script("onnx_export.py", model, job, f"--batch={batch}", *options, environment="--onnx"))
    return job


def revision() -> str:
    if (ROOT / "REVISION").exists():  # In the archive that tools/gpu_check makes.
        return (ROOT / "REVISION").read_text().strip()
    git = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    return subprocess.run(git, capture_output=True, text=True, check=False).stdout.strip() or "(no revision)"


def cpu_info() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def cpu_name() -> str:
    info = cpu_info()
    vectors = next((name for name in ("avx512f", "avx2") if name in info["flags"].split()), "sse2")
    return f"{info['model name']} (family {info['cpu family']}, {vectors})"


def cpu_has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu_info()["flags"].split())


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def print_rows(rows: list[dict[str, str]]) -> None:
    """A table of cells by their columns' titles. A row may leave some out."""
    header = list(dict.fromkeys(title for row in rows for title in row))
    print_table(header, ([row.get(title, "") for title in header] for row in rows))
