"""Lets contenders take turns, and keeps their reports.

A machine's speed drifts, so the contenders on one case run one after another, in an order that rotates
from round to round. Such a turn counts only if it is whole: reports from different turns are never compared.
"""

import argparse
import json
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from harness import SLUICE, Report, Runs, cpu_name, measure, output_of, revision, threads_per_rank

Case = TypeVar("Case")  # Its `str` names it, in progress lines and in the file of reports.
Contender = list[str] | Callable[[], Report]  # A command, or a function that measures.
Results = dict[Case, dict[str, Runs]]
Turn = dict[str, Report]

# A saved turn stands in for a new one only if these options, and the number of cores, were the same.
SETTINGS = ("device", "precision", "steps", "milliseconds", "photos")
VERSIONS = {
    "sluice": "Sluice",
    "torch": "PyTorch",
    "transformers": "transformers",
    "timm": "timm",
    "pillow": "Pillow",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "jax": "JAX",
    "llama_cpp": "llama-cpp-python",
    "onednn": "oneDNN",
    "tokenizers": "tokenizers",
}


def load(path: Path) -> list[tuple[object, Turn]]:
    """The file's turns, oldest first, each with what it was a turn at."""
    turns: dict[float, tuple[object, Turn]] = {}
    for number, text in enumerate(path.read_text().splitlines() if path.exists() else [], 1):
        try:
            line = json.loads(text)
            turns.setdefault(line["began"], (line["turn"], {}))[1][line["contender"]] = line["report"]
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{path}:{number}: this is not a report of tools/bench/run")
    return list(turns.values())


def play(contenders: Mapping[str, Contender], key: Report, path: Path) -> Turn:
    output_of([SLUICE, "--help"])  # If it needs building, that comes before the turn.
    machine = {"cpu": cpu_name(), "cores": threads_per_rank(), "sluice": revision()}
    order = deque(contenders.items())
    order.rotate(key["round"] - 1)
    began = time.time()
    turn = {}
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, contender in order:
        report = turn[name] = (contender() if callable(contender) else measure(contender)) | machine
        with path.open("a") as file:
            print(json.dumps({"turn": key, "began": began, "contender": name, "report": report}), file=file)
        print(f"round {key['round']}, {key['case']}, {name}: {report['step_ms']:.5g} ms", file=sys.stderr)
    return turn


def take_turns(
    part: str, cases: Mapping[Case, Mapping[str, Contender]], args: argparse.Namespace
) -> Results[Case]:
    """Measures the rounds that `args.reports` lacks, or with `args.print_only` just reads all that it has."""
    saved = load(args.reports)
    settings = {name: str(value) for name in SETTINGS if (value := getattr(args, name, None)) is not None}
    settings["cores"] = str(threads_per_rank())
    results: Results[Case] = {case: defaultdict(Runs) for case in cases}
    for number in range(1, 1 + (len(saved) if args.print_only else args.rounds)):
        for case, contenders in cases.items():
            key = {"part": part, "case": str(case), "round": number, **settings}
            whole = [turn for other, turn in saved if other == key and turn.keys() >= contenders.keys()]
            if whole or not args.print_only:
                turn = whole[-1] if whole else play(contenders, key, args.reports)
                for name in contenders:
                    results[case][name].reports.append(turn[name])
    for case, runs in results.items():
        if not runs:
            sys.exit(
                f"{args.reports} has no whole turn of {', '.join(cases[case])} at {case} with {settings}; "
                "give the options of the run that wrote it"
            )
    return {case: dict(runs) for case, runs in results.items()}


def describe(results: Results[Case]) -> str:
    """Where the reports come from, and how the rounds are summed up."""
    all_runs = [own for runs in results.values() for own in runs.values()]

    def seen(key: str) -> str:
        values = (str(report[key]) for own in all_runs for report in own.reports if report.get(key))
        return " and ".join(dict.fromkeys(values))

    versions = "; ".join(f"{name} {seen(key)}" for key, name in VERSIONS.items() if seen(key))
    rounds = " or ".join(map(str, sorted({len(own.reports) for own in all_runs})))
    return (
        f"On {seen('gpu') or seen('cpu')}. Cores: {seen('cores')}. Rounds: {rounds}. {versions}.\n"
        f"Times are ms. Each figure is the median (and range) of the rounds, "
        "within which the ratios are taken.\n"
    )
