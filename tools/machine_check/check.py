#!/usr/bin/env python3
"""Checks Sluice on this machine, carrying on past failures, and writes one report.

Run it with a Python that has PyTorch. With no arguments it takes at most ten minutes. Each part ends within
8 minutes; running one again replaces its section of the report. Exits with 1 if a check failed or ran out of
time. A missed target is no failure.
"""

import argparse
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

import checks
import jobs
import modes
import speeds
from machine import Check, Machine, NotApplicableError

PART_SECONDS = 470
USUAL_PARTS, USUAL_SECONDS = ("first", "profiles"), 590
CORES_PER_CHECK, FEWEST_AT_ONCE = 4, 3
LINES_OF_A_FAILURE = 6


@dataclass(frozen=True)
class Part:
    checks: list[Check]  # The most valuable first.
    together: bool = False  # Only checks that time nothing may run side by side.
    seconds: float = PART_SECONDS


def make_parts(quick: bool) -> dict[str, Part]:
    return {
        # The two longest start at once, and the others go on beside them.
        "first": Part(
            [checks.OP_TABLE, checks.MEMCHECK, checks.VERSIONS, *modes.MOST_TELLING],
            together=True,
            seconds=420,
        ),
        "profiles": Part(speeds.profiles(quick)),
        "ops": Part(checks.OPS, together=True),
        "modes": Part(modes.ONE_RANK, together=True),
        "ranks": Part([*modes.SEVERAL_RANKS, *checks.FAULTS], together=True),
        "jobs": Part(jobs.CHECKS, together=True),
        "large": Part(speeds.large(quick)),
        "language": Part(speeds.language(quick)),
        "small_bf16": Part(speeds.small("bf16", quick)),
        "switches": Part(speeds.switches(quick)),
        "small_f32": Part(speeds.small("f32", quick)),
        "sanitizer": Part([checks.MEMCHECK, checks.RACECHECK], together=True),
        "scaling": Part(speeds.scaling(quick)),
    }


def run_check(check: Check, host: Machine, end: float) -> str:
    """Returns its paragraph of the report."""
    start = time.monotonic()
    machine = host.for_check(check.title, min(start + check.seconds, end))
    try:
        machine.check_time()
        check.run(machine)
        verdict, reason = "PASSED", ""
    except NotApplicableError as error:
        verdict, reason = "SKIPPED", f": {error}"
    except Exception as error:  # Whatever broke, the other checks are still worth their machine.
        verdict, reason = "FAILED", f": {' '.join(str(error).split()) or repr(error)}"
    title = f"{check.title}: {verdict}{reason} ({time.monotonic() - start:.0f} s)"
    details = [f"    {line}\n" for text in machine.log for line in text.splitlines()]
    ending = details[-LINES_OF_A_FAILURE:] if verdict == "FAILED" else []
    print(f"{title}\n{''.join(ending)}", end="", flush=True)
    figures = "".join(f"- {line}\n" for line in machine.figures)
    figures += "".join(f"- {path}\n" for path in sorted(machine.folder.iterdir()) if path.stat().st_size)
    return f"### {title}\n\n{figures}\n{''.join(details)}\n"


def targets_in(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.startswith((f"- {speeds.MET}", f"- {speeds.MISSED}"))]


def count(text: str) -> str:
    titles = [line for line in text.splitlines() if line.startswith("### ")]
    verdicts = ("passed", "failed", "skipped")
    summary = ", ".join(
        f"{sum(f': {verdict.upper()}' in title for title in titles)} {verdict}" for verdict in verdicts
    )
    met = [speeds.MET in line for line in targets_in(text)]
    return f"{summary}; {sum(met)} of {len(met)} targets met" if met else summary


def write_section(report: Path, heading: str, body: str) -> None:
    old = report.read_text().split("\n## ")[1:] if report.exists() else []
    sections = {section.partition("\n")[0]: section for section in old} | {heading: f"{heading}\n\n{body}"}
    text = "".join(f"\n## {section}" for section in sections.values())
    summary = "\n".join([count(text), "", *targets_in(text)])
    report.write_text(f"# Sluice on this machine\n\n{summary}\n{text}")


def run_part(part: Part, host: Machine, end: float, report: Path, heading: str) -> str:
    """Returns its section of the report, which is written anew after each check."""
    workers = max(len(os.sched_getaffinity(0)) // CORES_PER_CHECK, FEWEST_AT_ONCE) if part.together else 1
    paragraphs = [""] * len(part.checks)
    pool = ThreadPoolExecutor(workers)
    try:
        places = {pool.submit(run_check, check, host, end): i for i, check in enumerate(part.checks)}
        for done in as_completed(places):
            paragraphs[places[done]] = done.result()
            write_section(report, heading, "".join(paragraphs))
    except BaseException:
        host.stopping.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    return "".join(paragraphs)


def main() -> None:
    start = time.monotonic()
    names = list(make_parts(quick=False))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"all, or some of {', '.join(names)}; by default the first two",
    )
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, and implies --quick")
    add("--quick", action="store_true", help="tiny models stand in for the timed ones")
    add("--only", metavar="TEXT", default="", help="just the checks whose titles have this text")
    add(
        "--cases",
        metavar="TEXT",
        default="",
        help="just the op table, and its cases with this in their names",
    )
    add("--seconds", type=float, help="a limit on all the parts together")
    add("--report", type=Path, default=Path("report.md"), help="its logs go into a folder beside it")
    args = parser.parse_args()
    for name in set(args.parts) - {*names, "all"}:
        parser.error(f"there is no part {name!r}; there are {', '.join(names)}")
    if args.report.is_dir() or not args.report.parent.is_dir():
        parser.error(f"--report {args.report} must be a file in a folder that exists")

    quick = args.quick or args.device == "cpu"
    parts = make_parts(quick)
    # The other parts cover what "first" does.
    wanted = [name for name in names if name != "first"] if "all" in args.parts else args.parts or USUAL_PARTS
    seconds = args.seconds if args.seconds is not None else math.inf if args.parts else USUAL_SECONDS
    texts = [text for text in (args.only, "op table" * bool(args.cases)) if text]
    chosen = {
        name: replace(parts[name], checks=matching)
        for name in wanted
        if (matching := [check for check in parts[name].checks if all(text in check.title for text in texts)])
    }
    if not chosen:
        parser.error(f"no check of {', '.join(wanted)} has {' and '.join(map(repr, texts))} in its title")
    logs = args.report.with_name(f"{args.report.stem}-logs")
    host = Machine.find(args.device, quick, logs, args.cases)
    if host.on_gpu and host.gpus == 0:
        parser.error("this Python's PyTorch sees no GPU; --device cpu rehearses without one")

    everything = ""
    for name, part in chosen.items():
        heading = f"{name} on {args.device}{', quick' * quick}{f', only {args.only!r}' * bool(args.only)}"
        heading += f", cases {args.cases!r}" * bool(args.cases)
        print(f"## {heading}", flush=True)
        end = min(time.monotonic() + part.seconds, start + seconds)
        everything += run_part(part, replace(host, folder=logs / name), end, args.report, heading)
    print(*targets_in(everything), f"The report is {args.report}", count(everything), sep="\n")
    sys.exit(", 0 failed" not in count(everything))


if __name__ == "__main__":
    main()
