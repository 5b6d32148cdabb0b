#!/usr/bin/env python3
"""Checks Sluice on this machine, carrying on past failures, and writes one report.

Run it with a Python that has PyTorch. Each part ends within 8 minutes; running one again replaces its
section of the report. Exits with 1 if anything failed.
"""

import argparse
import sys
import time
from pathlib import Path

from checks import PARTS, Check, NotApplicableError
from machine import Machine

PART_SECONDS = 470


def run_check(check: Check, machine: Machine) -> str:
    """Returns its paragraph of the report."""
    start = time.monotonic()
    machine.log.clear()
    try:
        check(machine)
        verdict, reason = "passed", ""
    except NotApplicableError as error:
        verdict, reason = "skipped", f": {error}"
    except Exception as error:  # Whatever broke, the other checks are still worth their machine.
        verdict, reason = "failed", f": {error}"
    title = (
        f"{(check.__doc__ or '').rstrip('.')}: {verdict.upper()}{reason} ({time.monotonic() - start:.0f} s)"
    )
    print(title, flush=True)
    details = "".join(f"    {line}\n" for text in machine.log for line in text.splitlines())
    return f"### {title}\n\n{details}\n"


def count(text: str) -> str:
    titles = [line for line in text.splitlines() if line.startswith("### ")]
    verdicts = ("passed", "failed", "skipped")
    return ", ".join(
        f"{sum(f': {verdict.upper()}' in title for title in titles)} {verdict}" for verdict in verdicts
    )


def write_section(report: Path, heading: str, body: str) -> None:
    old = report.read_text().split("\n## ")[1:] if report.exists() else []
    sections = {section.partition("\n")[0]: section for section in old} | {heading: f"{heading}\n\n{body}"}
    text = "".join(f"\n## {section}" for section in sections.values())
    report.write_text(f"# Sluice on this machine\n\n{count(text)}\n{text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    args = parser.parse_args()
    for part in set(args.parts) - set(PARTS):
        parser.error(f"there is no part {part!r}; there are {', '.join(PARTS)}")

    machine = Machine(args.device)
    everything = ""
    for part in args.parts or PARTS:
        part_end = time.monotonic() + PART_SECONDS
        body = ""
        for done, check in enumerate(PARTS[part]):
            # A check that hangs leaves the later ones their share of the time.
            machine.deadline = time.monotonic() + (part_end - time.monotonic()) / (len(PARTS[part]) - done)
            body += run_check(check, machine)
            write_section(args.report, f"{part} on {args.device}", body)
        everything += body
    print(f"The report is {args.report}\n{count(everything)}")
    sys.exit(", 0 failed" not in count(everything))


if __name__ == "__main__":
    main()
