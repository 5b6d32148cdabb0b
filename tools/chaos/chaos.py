#!/usr/bin/env python3
"""Kills training runs at random moments, resumes them, and checks that they end as if left alone."""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# 45 samples in batches of 8 make an epoch of six steps, the last of them short.
SAMPLES, CONTEXT, VOCABULARY = 45, 4, 13
TOKENS = {"tokens": {"path": "tokens", "format": "bytes", "length": CONTEXT}}
SIZES = {"layers": 4, "heads": 2, "width": 8, "vocab": VOCABULARY, "dropout": 0.1}
GPT2 = {"gpt2": SIZES | {"context": CONTEXT}}
MIXTRAL = {"llama": SIZES | {"layers": 2, "mlp_width": 8, "experts": 4, "balance": 0.01}}
JOB = {
    "model": GPT2,
    "data": {"train": TOKENS, "eval": TOKENS, "batch": 8, "drop_last": False},
    "optimizer": {"adamw": {"lr": 0.01}, "schedule": {"cosine": {"warmup_steps": 3}}},
    "epochs": 4,
    "checkpoint": {"every": 2, "keep": 1},
    "device": "cpu",
    "threads": 1,
}


def layout(ranks: int, model: object = GPT2, **parallel: object) -> list[str]:
    keys = {"model": model, "parallel": parallel}
    return [f"--nproc-per-node={ranks}", *(f"--set={key}={json.dumps(value)}" for key, value in keys.items())]


# Each start of a round takes any of a row's layouts, which must all give the same bits.
LAYOUTS = [
    [layout(1)],
    [layout(2)],
    [layout(2, shard="optimizer")],
    [layout(2, pipeline=2)],
    [layout(2, tensor=2)],
    [layout(2, context=2)],
    [layout(2, pipeline=2, micro_batches=4, interleave=2)],
    [layout(2, MIXTRAL, expert=2)],
    *2
    * [
        [
            *(layout(ranks, fixed_shares=4) for ranks in (1, 2, 4)),
            layout(2, fixed_shares=4, shard="optimizer"),
            layout(4, fixed_shares=4, shard="parameters"),
            layout(4, fixed_shares=4, pipeline=2, shard="gradients"),
        ]
    ],
]
HANG_SECONDS = 60
EXIT_SECONDS = 10


class ChaosError(Exception):
    pass


def read(path: str | Path) -> str:
    """Nothing, for a file or a process that has gone."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


class Run:
    """One start of the command. It has a session of its own, by which its processes are known."""

    def __init__(self, sluice: Path, out: Path, flags: list[str]) -> None:
        self.out = out
        self.log = out.with_suffix(".log")
        self.ranks: list[int] = []
        self.began = time.monotonic()
        with self.log.open("a") as log:
            command = [str(sluice), "run", str(out.parent / "job.yaml"), "--out", str(out), *flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None or self.living_ranks():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def living_ranks(self) -> list[int]:
        pid = self.process.pid
        children = map(int, read(f"/proc/{pid}/task/{pid}/children").split())
        self.ranks += [child for child in children if child not in self.ranks]
        states = {rank: read(f"/proc/{rank}/stat").rpartition(")")[2].split() for rank in self.ranks}
        return [rank for rank, state in states.items() if state and state[0] != "Z" and int(state[3]) == pid]

    def goes_on(self, limit: float = HANG_SECONDS) -> bool:
        """Waits a moment. False once the launcher has ended."""
        if self.seconds() > limit:
            raise ChaosError(f"the run has not ended after {limit:.0f} s")
        time.sleep(0.0005)
        self.living_ranks()
        return self.process.poll() is None

    def rows(self) -> int:
        return read(self.out / "metrics.jsonl").count("\n")

    def is_saving(self) -> bool:
        with contextlib.suppress(OSError):
            return any(name.endswith(".tmp") for name in os.listdir(self.out / "checkpoints"))
        return False

    def leftovers(self) -> list[str]:
        segments = (line.split() for line in read("/proc/sysvipc/shm").splitlines()[1:])
        return [f"process {rank}" for rank in self.living_ranks()] + [
            f"shared memory segment {segment[1]}" for segment in segments if int(segment[4]) in self.ranks
        ]

    def finish(self, limit: float = HANG_SECONDS) -> int:
        while self.goes_on(limit):
            pass
        deadline = self.seconds() + EXIT_SECONDS
        while left := self.leftovers():
            if self.seconds() > deadline:
                raise ChaosError(f"the run left {', '.join(left)}")
            time.sleep(0.005)
        return self.process.returncode

    def succeed(self, limit: float = HANG_SECONDS) -> None:
        if status := self.finish(limit):
            raise ChaosError(f"a run that was left alone ended with status {status}")


@dataclass
class Result:
    rows: list[dict[str, Any]]
    model: bytes
    files: list[str]

    @staticmethod
    def of(out: Path) -> "Result":
        untimed = dict.fromkeys(("step_ms", "samples_per_s", "tokens_per_s", "mfu"), 0)
        rows = [json.loads(line) | untimed for line in read(out / "metrics.jsonl").splitlines()]
        files = sorted(re.sub(r"tfevents\.\d+", "tfevents.TIME", name) for name in os.listdir(out))
        return Result(rows, (out / "model.safetensors").read_bytes(), files)


@dataclass
class Reference:
    layouts: list[list[str]]
    result: Result
    start_up_seconds: float


def run_undisturbed(sluice: Path, out: Path, layouts: list[list[str]]) -> Reference:
    with Run(sluice, out, layouts[0]) as run:
        while run.rows() == 0 and run.goes_on():
            pass
        start_up_seconds = run.seconds()
        run.succeed()
    return Reference(layouts, Result.of(out), start_up_seconds)


def disturb(run: Run, reference: Reference, dice: random.Random) -> str:
    """Sends one signal, waits for the run to end, and says what it hit."""
    moment = dice.choice(["start-up", "step", "step", "save", "save"])
    seconds = dice.uniform(0, 1.1 * reference.start_up_seconds)
    rows = dice.randint(1, len(reference.result.rows))
    victim = dice.randrange(6)
    sent = dice.choice([signal.SIGKILL] * 6 + [signal.SIGTERM, signal.SIGUSR1])
    # The log tells when the rows are this start's own.
    starts = read(run.log).count("results go to")

    def is_time() -> bool:
        if moment == "start-up":
            return run.seconds() > seconds and bool(run.ranks)
        if read(run.log).count("results go to") == starts:
            return False
        return run.rows() >= rows and (moment == "step" or run.is_saving())

    while run.goes_on() and not is_time():
        pass
    ranks = run.living_ranks()
    if not ranks or run.process.returncode is not None:
        run.succeed()
        return "too late"
    with contextlib.suppress(ProcessLookupError):
        os.kill(run.process.pid if victim < 2 else ranks[victim % len(ranks)], sent)
    status = run.finish(run.seconds() + 2 * EXIT_SECONDS)
    if status not in (0, 128 + sent, -sent):
        raise ChaosError(f"{sent.name} during a {moment} gave status {status}")
    return f"{sent.name} to {'the launcher' if victim < 2 else 'a rank'}, {moment}"


def play_round(sluice: Path, out: Path, reference: Reference, dice: random.Random) -> list[str]:
    hits = []
    for attempt in range(dice.choice([1, 1, 2])):
        with Run(sluice, out, dice.choice(reference.layouts) + ["--resume"] * attempt) as run:
            hits.append(disturb(run, reference, dice))
    with Run(sluice, out, [*dice.choice(reference.layouts), "--resume"]) as run:
        run.succeed()
    result = Result.of(out)
    for part, expected in vars(reference.result).items():
        if vars(result)[part] != expected:
            raise ChaosError(f"after {hits}, the {part} and the undisturbed run's differ")
    return hits


def chaos(sluice: Path, folder: Path, seed: int, rounds: range) -> None:
    references: dict[int, Reference] = {}
    hits: Counter[str] = Counter()
    for number in rounds:
        row = number % len(LAYOUTS)
        if row not in references:
            references[row] = run_undisturbed(sluice, folder / f"undisturbed-{row}", LAYOUTS[row])
        out = folder / f"round-{number}"
        try:
            hits.update(play_round(sluice, out, references[row], random.Random(f"{seed} {number}")))
        except ChaosError as error:
            raise ChaosError(f"round {number}: {error}\n{read(out.with_suffix('.log'))}") from None
        shutil.rmtree(out)
    for hit, count in sorted(hits.items()):
        print(f"{count:5} {hit}")
    print(f"{len(rounds)} rounds ended bit-identical, with no hang, orphan or leftover shared memory")


def usage(pid: int) -> tuple[int, int, int]:
    """Resident KiB, threads and file descriptors."""
    status = {
        key: value
        for key, _, value in (line.partition(":") for line in read(f"/proc/{pid}/status").splitlines())
    }
    return int(status["VmRSS"].split()[0]), int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd"))


def soak(sluice: Path, folder: Path, steps: int) -> None:
    keys = [f"steps={steps}", "model.gpt2.layers=1", "checkpoint={every: 100}", "eval_every=1000"]
    samples: dict[int, list[tuple[int, int, int]]] = {}
    with Run(sluice, folder / "soak", layout(2) + [f"--set={key}" for key in keys]) as run:
        while run.goes_on(HANG_SECONDS + steps):
            time.sleep(0.1)
            for rank in run.living_ranks() if steps / 10 < run.rows() < steps * 0.99 else []:
                with contextlib.suppress(OSError, KeyError):
                    samples.setdefault(rank, []).append(usage(rank))
        run.succeed(HANG_SECONDS + steps)
    if not samples or min(map(len, samples.values())) < 20:
        raise ChaosError(f"{steps} steps are over too soon to tell")
    for rank, series in enumerate(samples.values()):
        # The least of each, since a save has a thread and files of its own while it lasts.
        part = len(series) // 5
        first, last = (
            [min(each) for each in zip(*some, strict=True)] for some in (series[:part], series[-part:])
        )
        print(f"rank {rank}: resident KiB, threads and descriptors went from {first} to {last}")
        if last[0] > first[0] + 1024 or last[1] > first[1] or last[2] > first[2]:
            raise ChaosError("they have grown")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sluice", type=Path, default=Path(__file__).parents[2] / "sluice", help="the command"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--first-round", type=int, default=0, help="to repeat one that failed")
    parser.add_argument("--soak", type=int, metavar="STEPS", help="watch one long run's resources instead")
    options = parser.parse_args()
    sluice = options.sluice.absolute()
    subprocess.run([sluice, "--help"], stdout=subprocess.DEVNULL, check=True)  # It may have to build first.

    folder = Path(tempfile.mkdtemp(prefix="sluice-chaos-", dir=os.environ.get("TEST_TMPDIR")))
    (folder / "job.yaml").write_text(json.dumps(JOB))
    tokens = random.Random(options.seed).choices(range(VOCABULARY), k=SAMPLES * CONTEXT + 1)
    (folder / "tokens").write_bytes(bytes(tokens))
    try:
        if options.soak:
            soak(sluice, folder, options.soak)
        else:
            chaos(
                sluice, folder, options.seed, range(options.first_round, options.first_round + options.rounds)
            )
    except ChaosError as error:
        print(f"{error}\nThe runs and their logs are in {folder}", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
