"""Times the GPT-2 124M training step in Sluice, PyTorch and JAX, each measurement in a process of its own."""

import argparse

from harness import HERE, Headline, print_table, script, sluice_bench, threads_per_rank
from turns import Results, describe, take_turns

PEERS = {"eager": "eager", "fused": "eager with fused AdamW"}
DEFAULTS = {"tokens": [(4, 256), (1, 1024)], "steps": 3, "rounds": 3}
TARGET = 1.3  # Over eager.


JAX = "JAX"


def jax_step(model: str, batch: int, length: int, args: argparse.Namespace) -> dict[str, list[str]]:
    sizes = [f"--batch={batch}", f"--length={length}", f"--steps={args.steps}"]
    return {JAX: script("jax_step.py", model, *sizes)} if args.device == "cpu" else {}


def jax_headlines(model: str, results: Results[str]) -> list[Headline]:
    return [
        Headline(f"{model} training: {case}", JAX, runs[JAX].over(runs["sluice"]).median(), 1.5)
        for case, runs in results.items()
        if JAX in runs
    ]


def command_for(contender: str, batch: int, length: int, args: argparse.Namespace) -> list[str]:
    if contender == "sluice":
        settings = {"data.batch": batch, "data.train.synthetic.shape": [length]}
        return sluice_bench(HERE / "gpt2.yaml", {**settings, "steps": args.steps, "device": args.device})
    command = script("pytorch_decoder.py", "gpt2", f"--mode={contender}")
    command += [f"--device={args.device}", f"--threads={threads_per_rank()}", f"--steps={args.steps}"]
    return [*command, f"--batch={batch}", f"--length={length}"]


def run(args: argparse.Namespace) -> list[Headline]:
    cases = {
        f"{batch} x {length}": {name: command_for(name, batch, length, args) for name in ("sluice", *PEERS)}
        | jax_step("gpt2", batch, length, args)
        for batch, length in args.tokens
    }
    results = take_turns("gpt2", cases, args)
    print(
        f"GPT-2 124M training step, AdamW, f32: the median of {args.steps} steps.\n{describe(results)}"
        "Memory is the peak resident host memory in MiB, beside that of the leaner PyTorch mode.\n"
    )
    header = [
        "Batch x tokens",
        "Sluice",
        *(f"PyTorch {name}" for name in PEERS.values()),
        *[JAX] * (args.device == "cpu"),
    ]
    rows = []
    for size, runs in results.items():
        ours = runs["sluice"]
        row = [size, *(own.step(0) for own in runs.values())]
        row += [ours.speedup(runs["eager"], TARGET), ours.speedup(runs["fused"])]
        theirs = min(runs[name].median("peak_rss_mb") for name in PEERS)
        rows.append([*row, f"{ours.median('peak_rss_mb'):.0f}", f"{theirs:.0f}"])
    print_table([*header, *(f"vs {name}" for name in PEERS), "Memory", "PyTorch's"], rows)
    return jax_headlines("GPT-2", results)
