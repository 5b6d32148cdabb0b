"""Times the ResNet-50 training step in Sluice and in PyTorch, and prints a Markdown table.

The contenders take turns, so that a busy machine slows them alike, and each measurement has a process of
its own, so that its peak memory is its own. Run it through tools/bench/run.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PEERS = {"eager": "eager", "channels_last": "channels-last"}

Report = dict[str, Any]


@dataclass
class Runs:
    """One contender's reports at one batch size, a report for each round."""

    reports: list[Report]

    def median(self, key: str) -> float:
        return statistics.median(float(report[key]) for report in self.reports)

    def step(self) -> str:
        times = [report["step_ms"] for report in self.reports]
        spread = f" ({min(times):.0f}-{max(times):.0f})" if len(times) > 1 else ""
        return f"{self.median('step_ms'):.1f}{spread}"


Results = dict[int, dict[str, Runs]]  # By batch size, then by contender.


def threads_per_rank(ranks: int) -> int:
    return max(len(os.sched_getaffinity(0)) // ranks, 1)


def command_for(contender: str, batch: int, ranks: int, args: argparse.Namespace) -> list[str]:
    if contender == "sluice":
        settings = {"data.batch": batch * ranks, "steps": args.steps, "device": args.device}
        command = [str(ROOT / "sluice"), "bench", str(ROOT / "examples/resnet50.yaml")]
        command += ["--nproc-per-node", str(ranks)]
        return command + [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(ranks)]
    command += [str(ROOT / "tools/bench/pytorch_step.py"), "--mode", contender, "--device", args.device]
    threads = threads_per_rank(ranks)
    return [*command, f"--batch={batch}", f"--threads={threads}", f"--steps={args.steps}"]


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


def describe_setting(ranks: int, args: argparse.Namespace, peer: Report) -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    vectors = next((name for name in ("avx512f", "avx2") if name in fields["flags"].split()), "sse2")
    hardware = peer["gpu"] or f"{fields['model name']} (family {fields['cpu family']}, {vectors})"
    return (
        f"ResNet-50 training step, 224x224, f32, on {hardware}. "
        f"Ranks: {ranks}; threads per rank: {threads_per_rank(ranks)}. "
        f"Sluice {revision()}; PyTorch {peer['torch']}{' with DDP' if ranks > 1 else ''}.\n"
        f"Times are ms: the median of {args.steps} steps, "
        f"then the median (and range) of {args.rounds} rounds. "
        "Memory is rank 0's peak resident host memory in MiB, beside that of the leaner PyTorch mode."
    )


def print_table(results: Results) -> None:
    header = ["Batch per rank", "Sluice", *(f"PyTorch {name}" for name in PEERS.values())]
    header += [*(f"vs {name}" for name in PEERS.values()), "Memory", "PyTorch's", "Share", "Compile"]
    rows = [header, ["---"] * len(header)]
    speedups = defaultdict(list)
    for batch, runs in results.items():
        ours = runs["sluice"]
        for peer in PEERS:
            speedups[peer].append(runs[peer].median("step_ms") / ours.median("step_ms"))
        memory = ours.median("peak_rss_mb")
        theirs = min(runs[peer].median("peak_rss_mb") for peer in PEERS)
        row = [str(batch), ours.step(), *(runs[peer].step() for peer in PEERS)]
        row += [f"{speedups[peer][-1]:.2f}x" for peer in PEERS]
        rows.append(
            [
                *row,
                f"{memory:.0f}",
                f"{theirs:.0f}",
                f"{memory / theirs:.0%}",
                f"{ours.median('compile_ms'):.0f}",
            ]
        )
    means = [f"{statistics.geometric_mean(speedups[peer]):.2f}x" for peer in PEERS]
    rows.append(["Geometric mean", *[""] * (1 + len(PEERS)), *means, *[""] * 4])
    for row in rows:
        print(f"| {' | '.join(row)} |")


def print_scaling(by_ranks: dict[int, Results]) -> None:
    (base_ranks, base), *others = by_ranks.items()
    print(f"Samples per second, relative to {base_ranks} rank(s) with the same batch per rank:\n")
    print(f"| Ranks | Batch per rank | Sluice | {' | '.join(f'PyTorch {name}' for name in PEERS.values())} |")
    print("| --- " * (3 + len(PEERS)) + "|")
    for ranks, results in others:
        for batch, runs in results.items():
            gains = [
                base[batch][name].median("step_ms") / own.median("step_ms") for name, own in runs.items()
            ]
            print(
                f"| {ranks} | {batch} | {' | '.join(f'{gain * ranks / base_ranks:.2f}x' for gain in gains)} |"
            )


def compare(ranks: int, args: argparse.Namespace) -> Results:
    results = {batch: {name: Runs([]) for name in ("sluice", *PEERS)} for batch in args.batch}
    for _ in range(args.rounds):
        for batch, runs in results.items():
            for contender, own in runs.items():
                own.reports.append(measure(command_for(contender, batch, ranks, args)))
                print(f"batch {batch}, {contender}: {own.reports[-1]['step_ms']:.1f} ms", file=sys.stderr)
    print(describe_setting(ranks, args, results[args.batch[0]]["eager"].reports[0]), end="\n\n")
    print_table(results)
    print()
    return results


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench/run", description=__doc__)
    parser.add_argument("--batch", type=positive, nargs="+", default=[1, 2, 4, 8, 16], help="per rank")
    parser.add_argument(
        "--ranks",
        type=positive,
        nargs="+",
        default=[1],
        help="above 1, PyTorch uses DDP; several give the scaling",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=positive, default=7, help="timed steps in each process")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each contender gets")
    args = parser.parse_args()

    by_ranks = {ranks: compare(ranks, args) for ranks in args.ranks}
    if len(by_ranks) > 1:
        print_scaling(by_ranks)


if __name__ == "__main__":
    main()
