"""Times the ResNet-50 training step in Sluice and in PyTorch.

Each measurement has a process of its own, so that its peak memory is its own.
"""

import argparse
import statistics
import sys
from collections import defaultdict

from harness import (
    ROOT,
    Report,
    Runs,
    hardware,
    measure,
    print_table,
    revision,
    sluice_bench,
    threads_per_rank,
)

PEERS = {"eager": "eager", "channels_last": "channels-last"}
DEFAULTS = {"batch": [1, 2, 4, 8, 16], "ranks": [1], "steps": 7, "rounds": 3}

Results = dict[int, dict[str, Runs]]  # By batch size, then by contender.


def command_for(contender: str, batch: int, ranks: int, args: argparse.Namespace) -> list[str]:
    if contender == "sluice":
        settings = {"data.batch": batch * ranks, "steps": args.steps, "device": args.device}
        return sluice_bench(ROOT / "examples/resnet50.yaml", settings, "--nproc-per-node", str(ranks))
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(ranks)]
    command += [str(ROOT / "tools/bench/pytorch_step.py"), "--mode", contender, "--device", args.device]
    threads = threads_per_rank(ranks)
    return [*command, f"--batch={batch}", f"--threads={threads}", f"--steps={args.steps}"]


def describe_setting(ranks: int, args: argparse.Namespace, peer: Report) -> str:
    return (
        f"ResNet-50 training step, 224x224, f32, on {hardware(peer['gpu'])}. "
        f"Ranks: {ranks}; threads per rank: {threads_per_rank(ranks)}. "
        f"Sluice {revision()}; PyTorch {peer['torch']}{' with DDP' if ranks > 1 else ''}.\n"
        f"Times are ms: the median of {args.steps} steps, "
        f"then the median (and range) of {args.rounds} rounds. "
        "Memory is rank 0's peak resident host memory in MiB, beside that of the leaner PyTorch mode."
    )


def print_speeds(results: Results) -> None:
    header = ["Batch per rank", "Sluice", *(f"PyTorch {name}" for name in PEERS.values())]
    header += [*(f"vs {name}" for name in PEERS.values()), "Memory", "PyTorch's", "Share", "Compile"]
    rows = []
    speedups = defaultdict(list)
    for batch, runs in results.items():
        ours = runs["sluice"]
        for peer in PEERS:
            speedups[peer].append(runs[peer].median() / ours.median())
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
    print_table(header, rows)


def print_scaling(by_ranks: dict[int, Results]) -> None:
    (base_ranks, base), *others = by_ranks.items()
    print(f"Samples per second, relative to {base_ranks} rank(s) with the same batch per rank:\n")
    rows = []
    for ranks, results in others:
        for batch, runs in results.items():
            gains = [base[batch][name].median() / own.median() for name, own in runs.items()]
            rows.append([str(ranks), str(batch), *(f"{gain * ranks / base_ranks:.2f}x" for gain in gains)])
    print_table(["Ranks", "Batch per rank", "Sluice", *(f"PyTorch {name}" for name in PEERS.values())], rows)


def compare(ranks: int, args: argparse.Namespace) -> Results:
    results = {batch: {name: Runs() for name in ("sluice", *PEERS)} for batch in args.batch}
    for _ in range(args.rounds):
        for batch, runs in results.items():
            for contender, own in runs.items():
                own.reports.append(measure(command_for(contender, batch, ranks, args)))
                print(f"batch {batch}, {contender}: {own.reports[-1]['step_ms']:.1f} ms", file=sys.stderr)
    print(describe_setting(ranks, args, results[args.batch[0]]["eager"].reports[0]), end="\n\n")
    print_speeds(results)
    return results


def run(args: argparse.Namespace) -> None:
    by_ranks = {ranks: compare(ranks, args) for ranks in args.ranks}
    if len(by_ranks) > 1:
        print_scaling(by_ranks)
