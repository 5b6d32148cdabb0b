"""The checks. Each raises if it fails, and its docstring is its title in the report."""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from machine import ROOT, Machine

Check = Callable[[Machine], None]

SMALL_JOB = [
    "examples/resnet50.yaml",
    *("--set", "model.resnet.depth=18"),
    *("--set", "data.train.synthetic.shape=[3, 64, 64]"),
]


class NotApplicableError(Exception):
    """This machine cannot run the check."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


def run_tests(machine: Machine, *command: object) -> str:
    output = machine.run(*command, "--gtest_brief=1")
    # A GPU test skips itself when it finds no GPU, which here must not pass.
    expect(re.search(r"\[  PASSED  \] [1-9]", output) and "SKIPPED" not in output, "tests were skipped")
    return output


def two_rank_variables(machine: Machine) -> dict[str, str]:
    return {"SLUICE_TEST_SHARE_GPU": "1"} if machine.on_gpu and machine.gpus < 2 else {}


def versions(machine: Machine) -> None:
    """The machine and its libraries."""
    machine.log.append(f"Sluice {(ROOT / 'REVISION').read_text()}GPUs: {machine.gpus}")
    machine.run(sys.executable, "-c", "import torch, torchvision, safetensors; print(torch.__version__)")
    if machine.on_gpu:
        machine.run("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv")
    found = machine.run("sh", "-c", "ldd lib/libsluice_cuda.so | grep -E 'libcu|libn[cv]|not found'")
    expect(not machine.on_gpu or "not found" not in found, "the plug-in needs CUDA 13, cuDNN 9 and NCCL 2")


def op_table(machine: Machine) -> None:
    """The op table, on the CPU and the GPU, against one reference."""
    if machine.on_gpu:
        run_tests(machine, "bin/cuda_test")
    run_tests(machine, "bin/kernels_test")


def sanitize(machine: Machine, tool: str) -> None:
    if not machine.on_gpu:
        raise NotApplicableError("compute-sanitizer needs a GPU")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}")
    if sanitizer is None:
        raise NotApplicableError("compute-sanitizer is not installed")
    # cuDNN and cuBLASLt probe with calls that fail by design; our own calls' errors fail the test itself.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    run_tests(machine, sanitizer, *options, "bin/cuda_test")


def memcheck(machine: Machine) -> None:
    """The op table under compute-sanitizer's memcheck."""
    sanitize(machine, "memcheck")


def racecheck(machine: Machine) -> None:
    """The op table under compute-sanitizer's racecheck."""
    sanitize(machine, "racecheck")


def recorded_training(machine: Machine) -> None:
    """Training against PyTorch's recorded results."""
    settings = ["Cuda1", "Cuda2"][: max(machine.gpus, 1)] if machine.on_gpu else ["Cpu1", "Cpu3"]
    run_tests(machine, "bin/pytorch_test", "--gtest_filter=" + ":".join(f"*/{name}" for name in settings))


def against_pytorch(machine: Machine, *options: str, **variables: str) -> None:
    script = "test/job/pytorch/check_command.py"
    machine.run(sys.executable, script, f"--device={machine.device}", *options, status=0, **variables)


def live_training(machine: Machine) -> None:
    """ResNet-50 at 224x224 against this machine's PyTorch."""
    against_pytorch(machine, "--depth=50", "--size", "224", "224", "--batch=4")


def two_ranks(machine: Machine) -> None:
    """Two ranks with an uneven batch against PyTorch."""
    against_pytorch(machine, "--ranks=2", "--batch=7", **two_rank_variables(machine))


def children_of(parent: int) -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            if f"\nPPid:\t{parent}\n" in status.read_text():
                children.append(int(status.parent.name))
        except OSError:  # It has ended meanwhile.
            continue
    return sorted(children)


def killed_rank(machine: Machine) -> None:
    """A killed rank stops the job within 10 s."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "out/metrics.jsonl")
        command = ["./sluice", "run", *SMALL_JOB, "--set=steps=1000000", f"--set=device={machine.device}"]
        command += ["--nproc-per-node=2", f"--out={metrics.parent}"]
        with machine.start(*command, **two_rank_variables(machine)) as launcher:
            while not metrics.exists() or metrics.read_text().count("\n") < 3:
                expect(launcher.poll() is None and time.monotonic() < machine.deadline, "it did not train")
                time.sleep(0.1)
            ranks = children_of(launcher.pid)
            expect(len(ranks) == 2, f"the launcher has the children {ranks}")
            os.kill(ranks[1], signal.SIGKILL)
            expect(launcher.wait(10) != 0, "the job reported success")
            expect(not any(Path(f"/proc/{rank}").exists() for rank in ranks), "a rank was left behind")
    expect(re.search(r"rank \d .*SIGKILL", machine.log[-1]), "no message names the rank and the signal")


def too_many_ranks(machine: Machine) -> None:
    """More ranks than GPUs are refused."""
    options = ["--set=device=cuda", f"--nproc-per-node={machine.gpus + 1}"]
    output = machine.run("./sluice", "bench", *SMALL_JOB, *options, status=2, SLUICE_TEST_SHARE_GPU="0")
    expect("GPU" in output, "the message does not name the cause")


def compare(machine: Machine, *options: str) -> None:
    # The CPU needs short runs to rehearse within the time.
    length = ["--steps=30", "--rounds=1"] if machine.on_gpu else ["--steps=1", "--rounds=1"]
    # torch.compile would outlast the time, and the floor's program is not in the archive.
    command = ["tools/bench/compare.py", "--modes", "eager", "channels_last", "--no-floor"]
    machine.run(sys.executable, *command, f"--device={machine.device}", *length, *options)


def speed(machine: Machine) -> None:
    """The ResNet-50 step beside PyTorch."""
    compare(machine, "--ranks=1")


def scaling(machine: Machine) -> None:
    """The ResNet-50 step beside DDP, and the scaling from one rank."""
    if machine.on_gpu and machine.gpus < 2:
        raise NotApplicableError("it needs two GPUs")
    ranks, batches = (machine.gpus, ["4", "16"]) if machine.on_gpu else (2, ["1"])
    compare(machine, "--ranks", "1", str(ranks), "--batch", *batches)


PARTS: dict[str, list[Check]] = {
    "ops": [versions, op_table],
    "sanitizer": [memcheck, racecheck],
    "training": [recorded_training, live_training],
    "ranks": [too_many_ranks, two_ranks, killed_rank],
    "speed": [speed],
    "scaling": [scaling],
}
