#!/usr/bin/env python3
"""tools/machine_check runs the op table's real program, on a simulated GPU with faults."""

import contextlib
import io
import os
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

sys.path.insert(0, "tools/machine_check")
import cases
import machine

PROGRAM = "test/gpu_sim/faulty_op_table"
OPS = ("slice", "pad", "concat", "iota", "gather", "cumsum")


class HangClock:
    """Runs only while the process lives that has said that it hangs, so a slow machine hangs nothing else."""

    sleep = staticmethod(time.sleep)

    def __init__(self, file):
        self.file, self.seconds = file, 0

    def monotonic(self):
        process = self.file.read_text() if self.file.exists() else ""
        self.seconds += 20 if process and Path("/proc", process).exists() else 0
        return self.seconds


class Cases(unittest.TestCase):
    def setUp(self):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(mock.patch.object(machine, "ROOT", Path.cwd()))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host = machine.Machine("cuda", quick=False, gpus=1, environment=dict(os.environ), folder=folder)
        self.machine = host.for_check("The op table", time.monotonic() + 280)
        names = cases.list_cases(self.machine, PROGRAM, ":".join(f"*/{op}_*" for op in OPS))
        # One case of each op, in the order in which they run.
        self.names = {op: next(name for name in names if f"/{op}_" in name) for op in OPS}
        self.ops = sorted(OPS, key=lambda op: names.index(self.names[op]))

    def run_cases(self, variables, **options):
        cases.run_cases(self.machine, PROGRAM, ":".join(self.names.values()), variables, **options)

    def starts(self):
        return (self.machine.folder / machine.OUTPUT).read_text().count("--gtest_flagfile")

    def test_goes_on_after_each_kind_of_fault_and_blames_only_its_case(self):
        faults = dict(zip(("WRONG_RESULT", "STICKY_ERROR", "CRASH", "HANG"), self.ops[1:], strict=False))
        clock = HangClock(self.machine.folder / "hung")
        summary = "^2 cases passed, 4 failed, 0 got no time$"
        with mock.patch.object(cases, "time", clock), self.assertRaisesRegex(RuntimeError, summary):
            self.run_cases(faults | {"HUNG_PROCESS_FILE": str(clock.file)})
        endings = ["ended with status 1", "was killed by SIGSEGV", "hung for 60 s"]
        verdicts = ["failed", *(f"the process {ending}" for ending in endings)]
        expected = [f"{self.names[op]}: {text}" for op, text in zip(faults.values(), verdicts, strict=True)]
        self.assertEqual(self.machine.figures, expected)
        self.assertIn("only a new process can use the GPU again", "".join(self.machine.log))
        self.assertEqual(self.starts(), 4)

    def test_an_overrun_shows_only_among_separate_allocations(self):
        self.run_cases({"OVERRUN": "slice"})
        self.assertEqual(self.machine.figures, ["6 cases passed, 0 failed, 0 got no time"])
        self.assertEqual(self.starts(), 1)
        with self.assertRaisesRegex(RuntimeError, "^5 cases passed, 1 failed"):
            self.run_cases({"OVERRUN": "slice", "SLUICE_TEST_SEPARATE_OPERANDS": "1"})
        self.assertIn(self.names["slice"], self.machine.figures[-1])

    def test_nothing_passes_by_not_running(self):
        with self.assertRaisesRegex(RuntimeError, "has no case like nothing"):
            cases.run_cases(self.machine, PROGRAM, "nothing")
        with self.assertRaisesRegex(RuntimeError, "ended with status 1 before its next case"):
            self.run_cases({}, under=["false"])
        with self.assertRaisesRegex(RuntimeError, "no case failed, but it ended with status 3"):
            self.run_cases({}, under=["sh", "-c", '"$@"; exit 3', "sh"])

    def test_a_sanitizers_report_fails_the_case_that_it_is_in(self):
        report = f"/RUN.*{self.ops[2]}_/a ========= Race reported between Write access and Read access"
        with self.assertRaisesRegex(RuntimeError, "^5 cases passed, 1 failed"):
            self.run_cases({}, under=["sh", "-c", f'"$@" | sed "{report}"', "sh"])
        self.assertEqual(self.machine.figures, [f"{self.names[self.ops[2]]}: the sanitizer objects"])

    def test_each_check_has_its_own_log_of_choices(self):
        cases.run_cases(self.machine, PROGRAM, "*/matmul_bias_f32")
        self.assertRegex((self.machine.folder / machine.CHOICES).read_text(), r"matmul\(.*: takes algorithm")


if __name__ == "__main__":
    unittest.main()
