"""Trains and serves small models with the `sluice` command, in each mode, and compares with PyTorch.

PyTorch is imported only when a check needs it, so that a missing package fails just those checks.
"""

import json
import sys
import tempfile
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from machine import BF16_TRAFFIC, CUDA_SWITCHES, NO_GRAPH, PASSES, Check, Machine, expect, sets, without

if TYPE_CHECKING:
    from references import Outcome
    from subjects import Subject

PYTORCH_LOCK = threading.Lock()  # Its random numbers and its exporter are global.
RESNET, GPT2, VIT, ONNX, PHOTOS = "ResNet", "GPT-2", "ViT", "ONNX model", "ViT on photographs"
SAVED_STEPS = 3


@dataclass(frozen=True)
class Run:
    subject: str
    precision: str = "f32"
    ranks: int = 1
    settings: tuple[str, ...] = ()
    off: tuple[str, ...] = ()  # Optimisations.
    adamw: bool = False  # With clipping. Otherwise SGD.
    evaluates: bool = False
    groups: int = 1  # The parts of a batch that batch norm takes by themselves.

    def __str__(self) -> str:
        words = [self.subject, self.precision, "AdamW" * self.adamw, "evaluated" * self.evaluates]
        words += [f"{self.ranks} ranks" * (self.ranks > 1), *self.settings]
        return ", ".join(filter(None, [*words, f"without {' '.join(self.off)}" * bool(self.off)]))

    def plus(self, *settings: str) -> "Run":
        return replace(self, settings=(*self.settings, *settings))


def subject_of(run: Run) -> "Subject":
    with PYTORCH_LOCK:
        import subjects

        return subjects.make_subject(run.subject)


def call(machine: Machine, run: Run, command: str, *options: object) -> None:
    flags, variables = without(*run.off)
    flags += sets(f"device={machine.device}", f"precision={run.precision}", *run.settings)
    # These models are too small for their products to lead chains, as a real one's do.
    variables |= {"SLUICE_TEST_FUSE_ALL": "1"}
    words = ["./sluice", command, subject_of(run).folder / "job.json", *flags, *options]
    machine.run(*words, status=0, **variables, **machine.sharing(run.ranks))


def train(machine: Machine, run: Run, first: Run | None = None) -> "Outcome":
    """With `first`, that takes the first steps, and `run` resumes from its checkpoint."""
    evaluated = subject_of(run).folder / "eval.safetensors"
    import references

    settings = ["threads=1", references.optimizer_setting(run.adamw)]
    settings += [f"data.eval.tensors.path={evaluated}", "eval_every=3"] * run.evaluates
    with tempfile.TemporaryDirectory() as folder:

        def take(part: Run, *options: str) -> None:
            call(
                machine,
                part.plus(*settings),
                "run",
                f"--nproc-per-node={part.ranks}",
                "--out",
                folder,
                *options,
            )

        if first:
            take(first, *sets("checkpoint.keep=1", f"steps={SAVED_STEPS}"))
            take(run, *sets("checkpoint.keep=1"), "--resume")
            expect("resuming from" in machine.log[-1], "it began again")
        else:
            take(run)
        outcome = references.Outcome.of_run(Path(folder))
    expect(run.evaluates == (outcome.evaluation is not None), "the evaluation has no finite loss")
    return outcome


def accept(machine: Machine, errors: dict[str, float], of_autocast: dict[str, float]) -> None:
    import references

    allowed, description = references.judge(errors, of_autocast)
    machine.log.append(description)
    expect(allowed, description)


def compare(machine: Machine, run: Run, found: "Outcome", truth: "Outcome | None" = None) -> None:
    """The truth is PyTorch's, unless it is given."""
    subject = subject_of(run)
    import references

    rounding = "bf16" if BF16_TRAFFIC in run.settings else run.precision
    with PYTORCH_LOCK:
        truth = truth or references.train(subject, run.adamw, run.groups)
        errors = references.training_errors(subject, found, truth)
        of_autocast = references.autocast_errors(subject, run.adamw, run.groups, rounding)
    accept(machine, errors, of_autocast)


def like_pytorch(run: Run) -> Check:
    def check(machine: Machine) -> None:
        compare(machine, run, train(machine, run))

    # Ranks that share a GPU take turns on it for each collective.
    return Check(str(run), check, seconds=120 + 25 * run.ranks)


def like_one_cpu_rank(run: Run, *random: str) -> Check:
    """PyTorch draws other random numbers, so the truth comes from the CPU back end."""

    def check(machine: Machine) -> None:
        plain = Run(run.subject, settings=(*random, "device=cpu"), adamw=run.adamw)
        compare(machine, run, train(machine, run.plus(*random)), truth=train(machine, plain))

    return Check(f"{run.plus(*random)}, against one CPU rank", check)


def resumed(first: Run, then: Run) -> Check:
    def check(machine: Machine) -> None:
        compare(machine, then, train(machine, then, first))

    return Check(f"Saved by {first}; resumed by {then}", check)


def same_bits(machine: Machine, run: Run) -> None:
    run = run.plus("deterministic=true")
    whole = train(machine, run)
    expect(whole.equals(train(machine, replace(run, off=("graphs",)))), "graphs change the result")
    expect(whole.equals(train(machine, run, first=run)), "resuming changes the result")
    expect(not any(NO_GRAPH in output for output in machine.log), "not all tasks ran as graphs")


def repeats(run: Run) -> Check:
    return Check(
        f"{run}: the same bits without graphs, and resumed", partial(same_bits, run=run), seconds=240
    )


def served(run: Run) -> Check:
    def check(machine: Machine) -> None:
        subject = subject_of(run)
        import references

        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "output.safetensors")
            call(machine, run, "infer", "--input", subject.folder / subject.infer_input, "--output", output)
            with PYTORCH_LOCK:
                errors, of_autocast = references.inference_errors(subject, output, run.precision)
        accept(machine, errors, of_autocast)

    return Check(f"Inference: {run}", check)


def full_size(model: str) -> Check:
    """The small models get other kernels from the libraries than these do."""

    def check(machine: Machine) -> None:
        with PYTORCH_LOCK:
            import references

        with tempfile.TemporaryDirectory() as name:
            folder, script = Path(name), "tools/machine_check/full_size.py"
            machine.run(
                sys.executable,
                script,
                model,
                folder,
                "--device",
                machine.device,
                *["--quick"] * machine.quick,
            )
            settings = sets(f"device={machine.device}", "precision=bf16", references.optimizer_setting(False))
            machine.run("./sluice", "run", folder / "job.json", *settings, "--out", folder / "out")
            losses = json.loads((folder / "losses.json").read_text())
            losses["Sluice"] = references.Outcome.of_run(folder / "out").losses
        for source, values in losses.items():
            machine.say(f"{model}, {source}: {' '.join(f'{loss:.4f}' for loss in values)}")

        def error_of(found: list[float]) -> dict[str, float]:
            return references.loss_error(zip(found, losses["truth"], strict=True))

        accept(machine, error_of(losses["Sluice"]), error_of(losses["autocast"]))
        untrained = error_of(losses["truth"][:1] * len(losses["truth"]))
        expect(not references.judge(untrained, error_of(losses["autocast"]))[0], "no training would pass too")

    return Check(
        f"{model} in bf16, at full size unless quick: the losses against PyTorch's", check, seconds=300
    )


def spread(subject: str, ranks: int, precision: str = "f32", groups: int = 1, **parallel: object) -> Run:
    settings = tuple(f"parallel.{key}={str(value).lower()}" for key, value in parallel.items())
    return Run(subject, precision, ranks, settings, adamw="shard" in parallel, groups=groups)


EVERYTHING = (*CUDA_SWITCHES, *PASSES)
DROPOUT, SWIN = "model.gpt2.dropout=0.1", ("data.augment=swin", "data.shuffle=true", "label_smoothing=0.1")

FULL_SIZE = [full_size("ResNet-50"), full_size("GPT-2 124M")]
MOST_TELLING = [
    *(like_pytorch(Run(name, "bf16", evaluates=True)) for name in (RESNET, GPT2)),
    *FULL_SIZE,
    like_pytorch(spread(RESNET, 2, "bf16", groups=2)),
    like_pytorch(spread(GPT2, 2, "bf16", tensor=2)),
    like_pytorch(Run(VIT, "bf16")),
    like_pytorch(Run(RESNET)),
]

ONE_RANK = [
    *(like_pytorch(Run(name, kind, evaluates=True)) for kind in ("f32", "bf16") for name in (RESNET, GPT2)),
    # If only the lines above fail, an optimisation is at fault.
    *(like_pytorch(Run(name, "bf16", off=EVERYTHING)) for name in (RESNET, GPT2)),
    *FULL_SIZE,
    repeats(Run(RESNET, "bf16")),
    repeats(Run(GPT2, "bf16", adamw=True).plus(DROPOUT)),
    repeats(Run(GPT2, "bf16")),
    *(like_pytorch(Run(name, kind)) for kind in ("f32", "bf16") for name in (VIT, ONNX)),
    *(like_pytorch(Run(name, kind)) for kind in ("f16", "tf32") for name in (RESNET, GPT2)),
    like_pytorch(Run(PHOTOS)),
    like_one_cpu_rank(Run(PHOTOS), *SWIN),
    like_one_cpu_rank(Run(GPT2), DROPOUT),
    *(served(Run(name)) for name in (RESNET, GPT2, VIT, ONNX, PHOTOS)),
    *(served(Run(name, "bf16")) for name in (RESNET, GPT2)),
    like_pytorch(spread(RESNET, 1, groups=2, micro_batches=2, recompute=True)),
    like_pytorch(spread(GPT2, 1, "bf16", micro_batches=4, recompute=True)),
    resumed(Run(GPT2, adamw=True), Run(GPT2, adamw=True)),
    *(
        like_pytorch(Run(RESNET, "bf16", off=(name,)))
        for name in EVERYTHING
        if name not in ("fused_attention", "collective_graphs")
    ),
    *(
        like_pytorch(Run(GPT2, "bf16", off=(name,)))
        for name in ("graphs", "epilogues", "chains", "fused_attention")
    ),
]

SEVERAL_RANKS = [
    like_pytorch(replace(spread(RESNET, 2, groups=2), evaluates=True)),
    like_pytorch(replace(spread(RESNET, 2, groups=2), off=EVERYTHING)),
    like_pytorch(replace(spread(RESNET, 2, groups=2), off=("collective_graphs",))),
    like_pytorch(spread(RESNET, 3, sync_batch_norm=True)),
    like_pytorch(spread(GPT2, 2, tensor=2)),
    like_pytorch(spread(GPT2, 2, pipeline=2, micro_batches=4)),
    like_pytorch(spread(GPT2, 2, shard="optimizer")),
    like_pytorch(spread(GPT2, 2, shard="gradients", micro_batches=2)),
    like_pytorch(spread(GPT2, 3, shard="parameters")),
    like_pytorch(spread(RESNET, 2, "bf16", groups=2)),
    like_pytorch(spread(GPT2, 2).plus(BF16_TRAFFIC)),
    like_pytorch(spread(GPT2, 2, "f16", shard="optimizer")),
    like_pytorch(
        spread(GPT2, 8, "bf16", tensor=2, pipeline=2, micro_batches=2, shard="parameters", recompute=True)
    ),
    repeats(spread(RESNET, 2, "bf16")),
    resumed(spread(GPT2, 2, shard="parameters"), replace(spread(GPT2, 2, tensor=2), adamw=True)),
    like_pytorch(spread(VIT, 2, "bf16", tensor=2)),
    like_pytorch(spread(RESNET, 2, tensor=2)),
    like_pytorch(spread(ONNX, 2, pipeline=2, micro_batches=2)),
    like_one_cpu_rank(spread(PHOTOS, 2, pipeline=2, micro_batches=2), *SWIN),
    like_one_cpu_rank(spread(GPT2, 2, tensor=2), DROPOUT),
    like_pytorch(spread(GPT2, 2, auto=True)),
]
