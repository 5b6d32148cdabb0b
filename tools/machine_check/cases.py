"""Runs a GoogleTest program's cases, and goes on in a new process after one that crashes, quits or hangs."""

import re
import signal
import tempfile
import time
from collections.abc import Sequence

from machine import POLL_SECONDS, Machine, Process, expect

STARTED = "[ RUN      ] "
FROM_SANITIZER = "========= "
MOST_NAMED = 20


def list_cases(machine: Machine, program: str, pattern: str) -> list[str]:
    names, suite = [], ""
    for line in machine.run(program, "--gtest_list_tests", f"--gtest_filter={pattern}").splitlines():
        if match := re.match(r"(\S+\.)(  #.*)?$", line):
            suite = match[1]
        elif line.startswith("  ") and suite:
            names.append(suite + line.split()[0])
    del machine.log[-2:]
    return names


def await_end(machine: Machine, process: Process, patience: float) -> str:
    """Says how it ended, unless it did so well."""
    printed, since = 0, time.monotonic()
    while process.poll() is None:
        if machine.is_late():
            return "was stopped, out of time"
        if process.printed_bytes() != printed:
            printed, since = process.printed_bytes(), time.monotonic()
        if time.monotonic() - since > patience:
            return f"hung for {patience:g} s"
        time.sleep(POLL_SECONDS)
    if process.returncode < 0:
        return f"was killed by {signal.Signals(-process.returncode).name}"
    return f"ended with status {process.returncode}" if process.returncode else ""


def faults_in(output: str, ending: str) -> dict[str, str]:
    """For each case that began: what went wrong, and then what it printed. Empty for one that passed."""
    faults = {}
    for section in output.split(STARTED)[1:]:
        name, _, text = section.partition("\n")
        verdict = re.search(rf"\[ +(OK|FAILED|SKIPPED) +\] {re.escape(name)}[ ,]", text)
        if verdict is None:
            faults[name] = f"the process {ending or 'ended'}\n{text}"
        elif verdict[1] != "OK":  # A GPU test skips itself when it finds no GPU, which here must not pass.
            faults[name] = f"{verdict[1].lower()}\n{text[: verdict.start()]}"
        else:
            text = text[: verdict.start()]
            faults[name] = f"the sanitizer objects\n{text}" if FROM_SANITIZER in text else ""
    return faults


def run_cases(
    machine: Machine,
    program: str,
    pattern: str,
    variables: dict[str, str] | None = None,
    under: Sequence[str] = (),
    patience: float = 60,
) -> None:
    """Raises unless all pass. A case hangs if nothing is printed for `patience` seconds."""
    names = list_cases(machine, program, pattern)
    expect(names, f"{program} has no case like {pattern}")
    done: dict[str, str] = {}
    while not machine.is_late() and (left := [name for name in names if name not in done]):
        with tempfile.NamedTemporaryFile("w") as flags:  # The names may not fit on a command line.
            print("--gtest_filter=" + ":".join(left), file=flags, flush=True)
            command = [*under, program, f"--gtest_flagfile={flags.name}", "--gtest_color=no"]
            with machine.start(*command, **variables or {}) as process:
                ending = await_end(machine, process, patience)
                faults = faults_in(process.printed(), ending)
        expect(faults, f"it {ending or 'ended'} before its next case, {left[0]}")
        expect(not ending or any(faults.values()), f"no case failed, but it {ending}")
        done |= faults
        reports = [f"{name}: {fault}" for name, fault in faults.items() if fault]
        machine.log[-1] = "".join(reports[:MOST_NAMED])
        for report in reports[:MOST_NAMED]:
            machine.say(report.partition("\n")[0])
    failed, unrun = sum(map(bool, done.values())), len(names) - len(done)
    summary = f"{len(done) - failed} cases passed, {failed} failed, {unrun} got no time"
    expect(not failed and not unrun, summary)
    machine.say(summary)
