"""Runs the archive's programs, with NVIDIA's libraries on their path and a deadline on each."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAX_LOGGED_CHARACTERS = 12_000


def nvidia_folders() -> list[Path]:
    """PyTorch's wheels bring CUDA, cuDNN and NCCL; a toolkit may as well."""
    wheels = [folder for entry in sys.path if entry for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    return [*wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")]


def count_gpus() -> int:
    query = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(query, capture_output=True, text=True, check=False).stdout or 0)


class Machine:
    def __init__(self, device: str) -> None:
        self.device = device
        self.on_gpu = device == "cuda"
        self.gpus = count_gpus()
        self.deadline = 0.0
        self.log: list[str] = []
        path = [*map(str, nvidia_folders()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.environment = os.environ | {"LD_LIBRARY_PATH": ":".join(path), "PYTHONUNBUFFERED": "1"}

    @contextlib.contextmanager
    def start(self, *command: object, **variables: str) -> Iterator["subprocess.Popen[str]"]:
        """Whatever the command started is ended afterwards, and its output logged."""
        words = list(map(str, command))
        self.log.append("$ " + " ".join([*(f"{name}={value}" for name, value in variables.items()), *words]))
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                words,
                cwd=ROOT,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                output.seek(0)
                text = output.read()
                half = MAX_LOGGED_CHARACTERS // 2
                self.log.append(text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}")
                # A process inside a stuck driver call does not die at once.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)

    def run(self, *command: object, status: int = 0, **variables: str) -> str:
        """Returns the output, and raises unless the command ends in time with this status."""
        with self.start(*command, **variables) as process:
            try:
                process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise TimeoutError("out of time") from None
        if process.returncode != status:
            raise RuntimeError(f"exit status {process.returncode}, not {status}")
        return self.log[-1]
