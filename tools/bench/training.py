"""Times the ResNet-50 training step in Sluice and in PyTorch, beside its convolutions alone."""

import argparse
import sys

import chart
from harness import ROOT, Headline, Runs, measure, plural, print_rows, program, threads_per_rank
from train_step import (
    MODES,
    OURS,
    Work,
    contenders,
    describe_precision,
    lacks_instructions,
    mean_speedups,
    print_speeds,
    pytorch_step,
    sluice_step,
    speedups,
)
from turns import Results, describe, take_turns

DEFAULTS = {
    "batch": [1, 2, 4, 8, 16],
    "ranks": None,
    "modes": ["eager", "channels_last", "compile"],
    "precision": "f32",
    "steps": None,
    "rounds": 2,
    "no_floor": False,
    "warm_cache": False,
    "chart": None,
}

FLOOR = "oneDNN's convolutions"
RECOMPUTING = "Sluice with recompute"
BATCH = "Batch per rank"
DEFAULT_SPINNING = "GOMP_SPINCOUNT=300000"  # Our launcher would lower it, which could slow oneDNN.


def steps_for(batch: int, args: argparse.Namespace) -> int:
    return int(args.steps or (max(2, 8 // batch) if args.device == "cpu" else 30))


def commands_for(work: Work, args: argparse.Namespace) -> dict[str, list[str]]:
    steps = steps_for(work.batch, args)
    ours = {OURS: sluice_step(work, ROOT / "examples/resnet50.yaml", steps, args)}
    if args.device == "cpu" and not args.no_floor and not lacks_instructions(args):
        floor = program("conv_floor", args.precision, work.batch, threads_per_rank(work.ranks))
        ours[FLOOR] = ["env", DEFAULT_SPINNING, *floor]
    commands = contenders(work, ours, steps, args)
    # What it saves on a GPU would not show in the host's memory.
    if args.device == "cpu" and work.batch == max(args.batch):
        commands[RECOMPUTING] = [*ours[OURS], "--set", "parallel.recompute=true"]
    return commands


def floor_cells(runs: dict[str, Runs]) -> dict[str, str]:
    if FLOOR not in runs:
        return {}
    ours, floor = runs[OURS], runs[FLOOR]
    return {
        FLOOR: floor.step(),
        "Step over them": str(ours.over(floor)),
        "f32 FMA floor": f"{floor.median('fma_floor_ms'):.1f}",
        "Step over it": str(ours.over(floor, "fma_floor_ms")),
    }


def cost_cells(ours: Runs, runs: dict[str, Runs]) -> dict[str, str]:
    memory = ours.median("peak_rss_mb")
    theirs = min(runs[mode].median("peak_rss_mb") for mode in MODES if mode in runs)
    return {
        "Memory": f"{memory:.0f}",
        "PyTorch's": f"{theirs:.0f}",
        "Share": f"{memory / theirs:.0%}",
        "Our compile time": f"{ours.median('compile_ms'):.0f}",
    }


def print_costs(results: Results[Work]) -> None:
    rows = []
    for work, runs in results.items():
        row = {BATCH: str(work.batch), OURS: runs[OURS].step()}
        rows.append(row | floor_cells(runs) | cost_cells(runs[OURS], runs))
        if lean := runs.get(RECOMPUTING):
            rows.append({BATCH: f"{work.batch}, `recompute`", OURS: lean.step()} | cost_cells(lean, runs))
    print_rows(rows)


def print_scaling(results: Results[Work], base_ranks: int) -> None:
    print(
        f"Median samples per second, relative to {plural(base_ranks, 'rank')} with the same batch per rank:\n"
    )
    rows = []
    for work, runs in results.items():
        if work.ranks != base_ranks:
            base = results[Work(work.model, work.batch, base_ranks)]
            row = {"Ranks": str(work.ranks), BATCH: str(work.batch)}
            for name, title in {OURS: OURS, **MODES}.items():
                if name in runs:
                    row[title] = f"{base[name].median() / runs[name].median() * work.ranks / base_ranks:.2f}x"
            rows.append(row)
    print_rows(rows)


def describe_ranks(ranks: int) -> str:
    beside = ", beside DDP" if ranks > 1 else ""
    return f"{plural(ranks, 'rank')} of {plural(threads_per_rank(ranks), 'thread')}{beside}"


def panel_of(results: Results[Work]) -> chart.Panel:
    groups = {str(work.batch): speedups(runs) for work, runs in results.items()}
    return chart.Panel(groups, mean_speedups(results))


def warm_cache(works: list[Work], args: argparse.Namespace) -> None:
    for work in works:
        report = measure(pytorch_step(work, "compile", 0, args))
        new, cached = report["graphs_compiled"], report["graphs_from_cache"]
        print(f"{work}: torch.compile compiled {new} graphs, and found {cached} cached", file=sys.stderr)


def run(args: argparse.Namespace) -> list[Headline]:
    all_ranks = args.ranks or ([1, 2] if args.device == "cpu" else [1])
    works = [Work("resnet50", batch, ranks) for batch in args.batch for ranks in all_ranks]
    if args.warm_cache:
        warm_cache(works, args)
        return []
    results = take_turns("training", {work: commands_for(work, args) for work in works}, args)
    steps = ", ".join(f"{steps_for(batch, args)} steps at batch {batch}" for batch in args.batch)
    print(
        f"ResNet-50 training step, 224x224, {describe_precision(args)}: the median of {steps}.\n"
        f"{describe(results)}"
        "Memory is rank 0's peak resident host memory in MiB, beside that of the leanest PyTorch mode.\n"
    )
    panels, headlines = {}, []
    for ranks in all_ranks:
        own = {work: runs for work, runs in results.items() if work.ranks == ranks}
        print(f"{describe_ranks(ranks)}:\n")
        print_speeds(own, BATCH, lambda work: str(work.batch), decimals=1)
        print_costs(own)
        panels[describe_ranks(ranks)] = panel_of(own)
        work, ratio = f"ResNet-50 training, {plural(ranks, 'rank')}", mean_speedups(own)["vs fastest mode"]
        headlines.append(Headline(work, "PyTorch's fastest mode", ratio, 2.3))
    if len(set(all_ranks)) > 1:
        print_scaling(results, all_ranks[0])
    if args.chart:
        title = f"ResNet-50 training step, {args.precision}: PyTorch's time over Sluice's"
        args.chart.write_text(chart.draw(title, BATCH, panels))
    return headlines
