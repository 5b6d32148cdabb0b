"""Times the GPT-2 124M training step in Sluice and in PyTorch, each measurement in a process of its own."""

import argparse
import sys

from harness import ROOT, Runs, hardware, measure, print_table, revision, sluice_bench, threads_per_rank

PEERS = {"eager": "eager", "fused": "eager with fused AdamW"}
DEFAULTS = {"tokens": [(4, 256), (1, 1024)], "steps": 3, "rounds": 3}
TARGET = 1.3  # Over eager.


def command_for(contender: str, batch: int, length: int, args: argparse.Namespace) -> list[str]:
    if contender == "sluice":
        settings = {"data.batch": batch, "data.train.synthetic.shape": [length]}
        return sluice_bench(
            ROOT / "tools/bench/gpt2.yaml", {**settings, "steps": args.steps, "device": args.device}
        )
    command = [sys.executable, str(ROOT / "tools/bench/pytorch_gpt2.py"), f"--mode={contender}"]
    command += [f"--device={args.device}", f"--threads={threads_per_rank()}", f"--steps={args.steps}"]
    return [*command, f"--batch={batch}", f"--length={length}"]


def run(args: argparse.Namespace) -> None:
    results = {size: {name: Runs() for name in ("sluice", *PEERS)} for size in args.tokens}
    for _ in range(args.rounds):
        for (batch, length), runs in results.items():
            for contender, own in runs.items():
                own.reports.append(measure(command_for(contender, batch, length, args)))
                print(f"{batch}x{length}, {contender}: {own.reports[-1]['step_ms']:.0f} ms", file=sys.stderr)
    peer = results[args.tokens[0]]["eager"].reports[0]
    print(
        f"GPT-2 124M training step, AdamW, f32, on {hardware(peer['gpu'])}. Threads: {threads_per_rank()}. "
        f"Sluice {revision()}; PyTorch {peer['torch']}.\n"
        f"Times are ms: the median of {args.steps} steps, "
        f"then the median (and range) of {args.rounds} rounds. "
        "Memory is the peak resident host memory in MiB, beside that of the leaner PyTorch mode.\n"
    )
    header = ["Batch x tokens", "Sluice", *(f"PyTorch {name}" for name in PEERS.values())]
    rows = []
    for (batch, length), runs in results.items():
        ours = runs["sluice"]
        row = [f"{batch} x {length}", *(own.step(0) for own in runs.values())]
        row += [ours.speedup(runs["eager"], TARGET), ours.speedup(runs["fused"])]
        theirs = min(runs[name].median("peak_rss_mb") for name in PEERS)
        rows.append([*row, f"{ours.median('peak_rss_mb'):.0f}", f"{theirs:.0f}"])
    print_table([*header, *(f"vs {name}" for name in PEERS), "Memory", "PyTorch's"], rows)
