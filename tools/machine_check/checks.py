"""The checks that run the test suite's programs, and those of faults."""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from cases import run_cases
from machine import CUDA_SWITCHES, ROOT, Check, Machine, NotApplicableError, expect, sets, without

SMALL_JOB = [
    "examples/resnet50.yaml",
    *sets("model.resnet.depth=18", "model.resnet.blocks=[1, 1]", "data.train.synthetic.shape=[3, 64, 64]"),
]
PACKAGES = "torch, torchvision, timm, transformers, onnx, safetensors, PIL"


def need_gpu(machine: Machine) -> None:
    if not machine.on_gpu:
        raise NotApplicableError("it needs a GPU")


def versions(machine: Machine) -> None:
    machine.log.append(f"Sluice {(ROOT / 'REVISION').read_text()}GPUs: {machine.gpus}")
    if machine.on_gpu:
        machine.run("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv")
    found = machine.run("sh", "-c", "ldd lib/libsluice_cuda.so | grep -E 'libcu|libn[cv]|not found'")
    expect(not machine.on_gpu or "not found" not in found, "the plug-in needs CUDA 13, cuDNN 9 and NCCL 2")
    machine.run("./sluice", "doctor", f"--device={machine.device}")
    listing = f"import {PACKAGES}\nfor each in {PACKAGES}: print(each.__name__, each.__version__)"
    machine.run(sys.executable, "-c", listing)


def gpu_op_table(machine: Machine, off: tuple[str, ...] = ()) -> None:
    if machine.on_gpu:
        run_cases(machine, "bin/cuda_test", f"*{machine.cases}*", without(*off)[1])
    else:
        machine.run("bin/cuda_test")  # It must at least start.
        need_gpu(machine)


def cpu_op_table(machine: Machine) -> None:
    usual = "CpuDeviceTest.*" if machine.quick else "*"
    run_cases(machine, "bin/kernels_test", f"*{machine.cases}*" if machine.cases else usual)


def recorded_training(machine: Machine) -> None:
    settings = ["Cuda1", "Cuda2"][: machine.gpus] if machine.on_gpu else ["Cpu1"]
    run_cases(machine, "bin/pytorch_test", ":".join(f"*/{name}" for name in settings), patience=200)


def onnx_operators(machine: Machine) -> None:
    run_cases(machine, "bin/onnx_test", f"OnnxExports.*/{machine.device.capitalize()}", patience=200)


def resnet50(machine: Machine) -> None:
    # No timed job has this batch, so none inherits convolutions that were tuned on a busy GPU.
    size = ["--depth=18", "--size", "64", "64"] if machine.quick else ["--depth=50", "--size", "224", "224"]
    script = "test/job/pytorch/check_command.py"
    machine.run(sys.executable, script, f"--device={machine.device}", *size, "--batch=5")


def sanitize(machine: Machine, tool: str) -> None:
    need_gpu(machine)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}")
    if sanitizer is None:
        raise NotApplicableError("compute-sanitizer is not installed")
    # cuDNN and cuBLASLt probe with calls that fail by design; our own calls' errors fail the test itself.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    options += ["--kernel-name=kns=sluice", "--show-backtrace=device"]
    # Or else a small overrun could land in the next allocation.
    options += ["--padding=256"] * (tool == "memcheck")
    # Timing every engine under a sanitizer would take all the time.
    variables = without("tuning")[1] | {"SLUICE_TEST_SEPARATE_OPERANDS": "1"}
    run_cases(machine, "bin/cuda_test", f"*{machine.cases}*", variables, [sanitizer, *options], patience=120)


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
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "out/metrics.jsonl")
        command = ["./sluice", "run", *SMALL_JOB, "--set=steps=1000000", f"--set=device={machine.device}"]
        command += ["--nproc-per-node=2", f"--out={metrics.parent}"]
        with machine.start(*command, **machine.sharing(2)) as launcher:
            while not metrics.exists() or metrics.read_text().count("\n") < 3:
                expect(launcher.poll() is None, "it did not train")
                machine.check_time()
                time.sleep(0.1)
            ranks = children_of(launcher.pid)
            expect(len(ranks) == 2, f"the launcher has the children {ranks}")
            os.kill(ranks[1], signal.SIGKILL)
            expect(launcher.wait(10) != 0, "the job reported success")
            expect(not any(Path(f"/proc/{rank}").exists() for rank in ranks), "a rank was left behind")
    expect(re.search(r"rank \d .*SIGKILL", machine.log[-1]), "no message names the rank and the signal")


def too_many_ranks(machine: Machine) -> None:
    options = ["--set=device=cuda", f"--nproc-per-node={machine.gpus + 1}"]
    output = machine.run("./sluice", "bench", *SMALL_JOB, *options, status=2, SLUICE_TEST_SHARE_GPU="0")
    expect("GPU" in output, "the message does not name the cause")


OP_TABLE = Check("The op table on the GPU, against a reference in f64", gpu_op_table, seconds=400)
VERSIONS = Check("The machine and its libraries", versions)
OPS = [
    OP_TABLE,
    VERSIONS,
    Check("ResNet-50, or if quick ResNet-18, against this machine's PyTorch", resnet50, seconds=240),
    Check("The op table with every switch off", partial(gpu_op_table, off=CUDA_SWITCHES), seconds=400),
    Check("Each ONNX operator and exporter, against ONNX Runtime and PyTorch", onnx_operators, seconds=240),
    Check("Training against PyTorch's recorded results", recorded_training, seconds=240),
    Check("The op table on this machine's CPU", cpu_op_table, seconds=240),
]
MEMCHECK, RACECHECK = (
    Check(f"The op table under compute-sanitizer's {tool}", partial(sanitize, tool=tool), seconds=470)
    for tool in ("memcheck", "racecheck")
)
FAULTS = [
    Check("A killed rank stops the job within 10 s", killed_rank),
    Check("More ranks than GPUs are refused", too_many_ranks),
]
