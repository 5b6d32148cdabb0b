"""Runs the archive's programs, with NVIDIA's libraries on their path and a deadline on each."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
# Of Sluice's kernels and of torch.compile's, so that a check leaves nothing outside the archive's folder.
CACHE = ROOT / "cache"
MAX_LOGGED_CHARACTERS = 12_000
MAX_NAME_CHARACTERS = 240
OUTPUT, CHOICES = "output.txt", "choices.txt"
POLL_SECONDS = 0.1

# What can be turned off: by SLUICE_CUDA_DISABLE, and by --disable-pass.
CUDA_SWITCHES = (
    "graphs",
    "collective_graphs",
    "tuning",
    "epilogues",
    "chains",
    "fused_attention",
    "wide_access",
    "kernel_cache",
)
PASSES = ("fusion", "buckets", "groups")
BF16_TRAFFIC = "parallel.gradient_traffic=bf16"
# From the warnings of a job that goes on without an optimisation.
NO_GRAPH, NO_FUSED_ATTENTION = "gives the same results more slowly", "cuDNN does not run"


class NotApplicableError(Exception):
    """This machine cannot run the check."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


def sets(*settings: str) -> list[str]:
    return [f"--set={setting}" for setting in settings]


def without(*names: str) -> tuple[list[str], dict[str, str]]:
    """The flags and the variables that turn these optimisations off."""
    flags = [f"--disable-pass={name}" for name in names if name not in CUDA_SWITCHES]
    switches = ",".join(name for name in names if name in CUDA_SWITCHES)
    return flags, {"SLUICE_CUDA_DISABLE": switches} if switches else {}


def nvidia_folders() -> list[Path]:
    """PyTorch's wheels bring CUDA, cuDNN and NCCL; a toolkit may as well."""
    wheels = [folder for entry in sys.path if entry for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    return [*wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")]


def count_gpus() -> int:
    query = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(query, capture_output=True, text=True, check=False).stdout or 0)


class Process(subprocess.Popen[bytes]):
    """The leader of a group of its own. Its output can be read while it runs."""

    def __init__(self, words: list[str], environment: dict[str, str], output: IO[bytes]) -> None:
        super().__init__(
            words,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.output = output.fileno()

    def printed_bytes(self) -> int:
        return os.fstat(self.output).st_size

    def printed(self) -> str:
        return os.pread(self.output, self.printed_bytes(), 0).decode(errors="replace")


@dataclass
class Machine:
    """Each check has a copy, with a deadline, a log, figures and a folder of its own."""

    device: str
    quick: bool
    gpus: int
    environment: dict[str, str]
    folder: Path  # For whole outputs, and the choices among the libraries' kernels.
    cases: str = ""  # The op table's are those with this in their names.
    stopping: threading.Event = field(default_factory=threading.Event)
    deadline: float = 0
    log: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)

    @staticmethod
    def find(device: str, quick: bool, folder: Path, cases: str) -> "Machine":
        path = [*map(str, nvidia_folders()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        environment = os.environ | {"LD_LIBRARY_PATH": ":".join(path), "PYTHONUNBUFFERED": "1"}
        environment |= {"XDG_CACHE_HOME": str(CACHE)}
        for name in ("SLUICE_CACHE", "SLUICE_CUDA_DISABLE"):
            environment.pop(name, None)
        return Machine(device, quick, count_gpus(), environment, folder, cases)

    def for_check(self, title: str, deadline: float) -> "Machine":
        folder = self.folder / re.sub(r"\W+", "-", title).strip("-")[:MAX_NAME_CHARACTERS]
        folder.mkdir(parents=True, exist_ok=True)
        for name in (OUTPUT, CHOICES):
            (folder / name).unlink(missing_ok=True)
        environment = self.environment | {"SLUICE_CUDA_LOG": str(folder.absolute() / CHOICES)}
        return replace(self, deadline=deadline, environment=environment, folder=folder, log=[], figures=[])

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def sharing(self, ranks: int) -> dict[str, str]:
        """The variables that let so many ranks run."""
        return {"SLUICE_TEST_SHARE_GPU": "1"} if self.on_gpu and self.gpus < ranks else {}

    def say(self, figure: str) -> None:
        """It is printed at once, so that it outlives a machine that is taken away."""
        self.figures.append(figure)
        print(f"  {figure}", flush=True)

    def is_late(self) -> bool:
        return time.monotonic() > self.deadline or self.stopping.is_set()

    def check_time(self) -> None:
        if self.is_late():
            raise TimeoutError("out of time")

    @contextlib.contextmanager
    def start(self, *command: object, **variables: str) -> Iterator[Process]:
        """Whatever the command started is ended afterwards, and its output logged."""
        self.check_time()
        words = list(map(str, command))
        with tempfile.TemporaryFile() as output:
            process = Process(words, self.environment | variables, output)
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                text = process.printed()
                half = MAX_LOGGED_CHARACTERS // 2
                self.log.append(" ".join(["$", *map("=".join, variables.items()), *words]))
                with (self.folder / OUTPUT).open("a") as whole:
                    print(self.log[-1], text, sep="\n", file=whole)
                self.log.append(text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}")
                # A process inside a stuck driver call does not die at once.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)

    def wait(self, process: Process, status: int = 0) -> None:
        """Raises unless it ends in time with this status."""
        while process.poll() is None:
            self.check_time()
            time.sleep(POLL_SECONDS)
        expect(process.returncode == status, f"exit status {process.returncode}, not {status}")

    def run(self, *command: object, status: int = 0, **variables: str) -> str:
        """Returns the output."""
        with self.start(*command, **variables) as process:
            self.wait(process, status)
            output = process.printed()
        for warning in (NO_GRAPH, NO_FUSED_ATTENTION):
            if lines := [line for line in output.splitlines() if warning in line]:
                self.say(f"Fell back: {lines[0]}")
        return output


@dataclass(frozen=True)
class Check:
    title: str
    run: Callable[[Machine], None]  # Raises if it fails.
    seconds: float = 150  # So that one which hangs leaves time for the others.
