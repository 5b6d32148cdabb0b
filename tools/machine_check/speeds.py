"""Measures the targets for a GPU's speed beside PyTorch, and what each optimisation gives."""

import contextlib
import json
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from machine import (
    BF16_TRAFFIC,
    CACHE,
    CUDA_SWITCHES,
    PASSES,
    Check,
    Machine,
    NotApplicableError,
    expect,
    sets,
    without,
)

MET, MISSED = "Target met", "Target MISSED"
# As PyTorch's time over ours, and as a share of the rate of a copy.
SMALL_OVER_EAGER, SMALL_OVER_COMPILED, LARGE_OVER_FASTEST, GPT2_OVER_COMPILED = 2.5, 1.1, 1.3, 1.1
QWEN_OVER_COMPILED = 1.2
BANDWIDTH_SHARE = 0.8

SMALL_BATCHES = (1, 16, 4, 2, 8)  # The ends first.
LARGE_BATCH = 256
PROFILED_STEPS = 10
SEQUENCES, LENGTH = 16, 1024
TINY_DECODER = {"layers": 1, "heads": 2, "width": 16, "vocab": 64}
QWEN = {"layers": 24, "heads": 14, "kv_heads": 2, "width": 896, "mlp_width": 4864, "vocab": 151936}
MODES = {"eager": "eager", "channels_last": "eager, channels-last", "compile": "torch.compile"}

Report = dict[str, Any]


@dataclass(frozen=True)
class Work:
    """A training step, as both sides are told of it."""

    model: str
    job: tuple[str, ...]
    script: tuple[str, ...]
    batch: int  # Per rank.
    precision: str
    steps: int
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}, {self.precision}" + f", {self.ranks} ranks" * (
            self.ranks > 1
        )


def resnet(batch: int, precision: str, quick: bool) -> Work:
    job, script = "examples/resnet50.yaml", "tools/bench/pytorch_step.py"
    if quick:
        tiny = sets("model={mlp: {widths: [32, 16, 10]}}", "data.train.synthetic.shape=[32]")
        return Work("A tiny MLP", (job, *tiny), (script, "--model=mlp-32-16-10"), 4, precision, steps=5)
    return Work("ResNet-50", (job,), (script,), batch, precision, steps=30 if batch == LARGE_BATCH else 100)


def decoder(name: str, family: str, peer: str, sizes: Report, quick: bool) -> Work:
    length = 8 if quick else LENGTH
    keys = sets(f"model={json.dumps({family: sizes})}", f"data.train.synthetic.shape=[{length}]")
    script = ("tools/bench/pytorch_decoder.py", peer, f"--length={length}", f"--sizes={json.dumps(sizes)}")
    title = f"{name}{', tiny,' * quick} on {length} tokens"
    return Work(title, ("tools/bench/gpt2.yaml", *keys), script, SEQUENCES, "bf16", steps=5 if quick else 30)


def gpt2(quick: bool, dropout: float = 0) -> Work:
    sizes = {"dropout": dropout, **(TINY_DECODER if quick else {})}
    return decoder(f"GPT-2 124M{' with dropout' * (dropout > 0)}", "gpt2", "gpt2", sizes, quick)


def qwen(quick: bool) -> Work:
    sizes = TINY_DECODER | {"kv_heads": 1, "mlp_width": 32} if quick else QWEN
    return decoder("Qwen2.5-0.5B", "llama", "qwen", sizes | {"tied": True, "qkv_bias": True}, quick)


def vit(quick: bool) -> Work:
    sizes = {"layers": 1, "heads": 2, "width": 16, "image_size": 32} if quick else {}
    side = sizes.get("image_size", 224)
    keys = sets(f"model={json.dumps({'vit': sizes})}", f"data.train.synthetic.shape=[3, {side}, {side}]")
    name, batch = ("A tiny ViT", 4) if quick else ("ViT-B/16", LARGE_BATCH)
    return Work(name, ("examples/resnet50.yaml", *keys), (), batch, "bf16", steps=5 if quick else 30)


def reports_in(output: str) -> list[Report]:
    reports = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    expect(reports, "it printed no figures")
    return reports


def time_sluice(
    machine: Machine, work: Work, off: tuple[str, ...] = (), more: tuple[str, ...] = (), profile: bool = False
) -> Report:
    flags, variables = without(*off)
    flags += ["--profile"] * profile
    flags += sets(f"device={machine.device}", f"precision={work.precision}", f"steps={work.steps}", *more)
    flags += [*sets(f"data.batch={work.batch * work.ranks}"), f"--nproc-per-node={work.ranks}"]
    return reports_in(machine.run("./sluice", "bench", *work.job, *flags, status=0, **variables))[-1]


def pytorch_command(machine: Machine, work: Work, mode: str) -> list[str]:
    options = {"mode": mode, "device": machine.device, "precision": work.precision, "batch": work.batch}
    options |= {"steps": work.steps, "threads": 1}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={work.ranks}"] if work.ranks > 1 else []
    return [
        sys.executable,
        *launcher,
        *work.script,
        *(f"--{name}={value}" for name, value in options.items()),
    ]


def time_pytorch(machine: Machine, work: Work, mode: str) -> float:
    return float(reports_in(machine.run(*pytorch_command(machine, work, mode)))[-1]["step_ms"])


def judge(machine: Machine, found: float, wanted: float, text: str) -> None:
    machine.say(f"{MET if found >= wanted else MISSED}{' in rehearsal' * machine.quick}: {text}")


def profile_step(machine: Machine, work: Work) -> None:
    step_ms = time_sluice(machine, replace(work, steps=min(work.steps, PROFILED_STEPS)), profile=True)[
        "step_ms"
    ]
    machine.say(f"{work}: {step_ms:.3f} ms. Each kernel's share is in the report, from bench --profile")


def beats(work: Work, wanted: float, *modes: str) -> Check:
    """The fastest of PyTorch's modes, by so many times."""

    def check(machine: Machine) -> None:
        ours = time_sluice(machine, work)["step_ms"]
        machine.say(f"Sluice: {ours:.3f} ms")
        theirs = {}
        for mode in modes:
            theirs[mode] = time_pytorch(machine, work, mode)
            machine.say(f"PyTorch, {MODES[mode]}: {theirs[mode]:.3f} ms")
        fastest = min(theirs, key=theirs.__getitem__)
        ratio = theirs[fastest] / ours
        text = f"{work}: {ratio:.2f}x {MODES[fastest]} ({ours:.3f} and {theirs[fastest]:.3f} ms)"
        judge(machine, ratio, wanted, f"{text}; the target is {wanted}x")
        if ratio < wanted:
            profile_step(machine, work)

    return Check(f"{work}, beside {'; '.join(MODES[mode] for mode in modes)}", check, seconds=240)


def compile_ahead(*works: Work) -> Check:
    """All at once, since one after another they would outlast the part."""

    def check(machine: Machine) -> None:
        try:
            with contextlib.ExitStack() as stack:
                commands = [pytorch_command(machine, replace(work, steps=0), "compile") for work in works]
                for process in [stack.enter_context(machine.start(*command)) for command in commands]:
                    machine.wait(process)
        finally:
            # These choices were timed on a busy GPU. PyTorch gets to make them again.
            for choice in list(CACHE.rglob("*.best_config")):
                choice.unlink()

    return Check("Filling torch.compile's cache", check, seconds=270)


def bandwidth(machine: Machine, off: tuple[str, ...] = ()) -> None:
    command = ["tools/bench/bandwidth.py", "bin/time_op", f"--device={machine.device}"]
    command += ["--elements=65536", "--milliseconds=2"] * machine.quick
    for row in reports_in(machine.run(sys.executable, *command, status=0, **without(*off)[1])):
        rate, copy = row["gb_per_s"], row["copy_gb_per_s"]
        text = f"{row['op']}: {rate / copy:.0%} of a copy's bandwidth ({rate:.0f} and {copy:.0f} GB/s)"
        if off:
            machine.say(text)
        else:
            judge(machine, rate / copy, BANDWIDTH_SHARE, f"{text}; the target is {BANDWIDTH_SHARE:.0%}")


def each_off(machine: Machine, work: Work) -> None:
    """All on comes first and last, to show the noise, and compiling with a full cache."""
    names = (*CUDA_SWITCHES, *PASSES)
    variants = {"All on": (), **{f"Without {name}": (name,) for name in names}, "All on again": ()}
    baseline, failed = None, []
    for title, off in variants.items():
        try:
            report = time_sluice(machine, work, off)
        except RuntimeError as error:  # Which of the others run is then worth all the more.
            machine.say(f"{title}: {error}")
            failed.append(title)
            continue
        baseline = baseline or report["step_ms"]
        step = f"{report['step_ms']:.3f} ms, {report['step_ms'] / baseline:.2f}x the first"
        machine.say(f"{title}: {step}; compiled in {report['compile_ms'] / 1e3:.1f} s")
    expect(not failed, f"these did not run: {'; '.join(failed)}")


def profiles(quick: bool) -> list[Check]:
    works = [resnet(LARGE_BATCH, "bf16", quick), gpt2(quick), vit(quick), gpt2(quick, 0.1), qwen(quick)]
    return [Check(f"{work}, profiled", partial(profile_step, work=work), seconds=100) for work in works]


def large(quick: bool) -> list[Check]:
    images, tokens = resnet(LARGE_BATCH, "bf16", quick), gpt2(quick)
    return [
        Check("2x upsampling and squared ReLU beside a copy", bandwidth, seconds=90),
        compile_ahead(images, tokens),
        beats(tokens, GPT2_OVER_COMPILED, "compile"),
        beats(images, LARGE_OVER_FASTEST, *MODES),
    ]


def language(quick: bool) -> list[Check]:
    dropping, llama = gpt2(quick, 0.1), qwen(quick)
    return [
        compile_ahead(dropping, llama),
        beats(dropping, GPT2_OVER_COMPILED, "compile"),
        beats(llama, QWEN_OVER_COMPILED, "compile"),
    ]


def small(precision: str, quick: bool) -> list[Check]:
    works = [resnet(batch, precision, quick) for batch in SMALL_BATCHES[: 1 if quick else None]]
    eager = [beats(work, SMALL_OVER_EAGER, "eager") for work in works]
    compiled = [beats(work, SMALL_OVER_COMPILED, "compile") for work in works]
    return [*eager[:2], compile_ahead(*works), *compiled[:2], *eager[2:], *compiled[2:]]


def switches(quick: bool) -> list[Check]:
    works = [
        resnet(4, "bf16", quick),
        gpt2(quick),
        resnet(LARGE_BATCH, "bf16", quick),
        resnet(4, "f32", quick),
    ]
    tables = [
        Check(f"{work}, with each optimisation off", partial(each_off, work=work), seconds=180)
        for work in dict.fromkeys(works)
    ]
    narrow = partial(bandwidth, off=("wide_access",))
    return [*tables, Check("2x upsampling and squared ReLU without wide_access", narrow, seconds=90)]


def on_all_gpus(machine: Machine, one: Work) -> None:
    if machine.on_gpu and machine.gpus < 2:
        raise NotApplicableError("it needs two GPUs")
    work = replace(one, ranks=max(machine.gpus, 2))
    alone, ours = (time_sluice(machine, each)["step_ms"] for each in (one, work))
    machine.say(f"{work}: {ours:.3f} ms, and {alone:.3f} on one, so {alone / ours:.0%} of perfect scaling")
    machine.say(f"Without buckets: {time_sluice(machine, work, off=('buckets',))['step_ms']:.3f} ms")
    machine.say(f"With {BF16_TRAFFIC}: {time_sluice(machine, work, more=(BF16_TRAFFIC,))['step_ms']:.3f} ms")
    theirs = time_pytorch(machine, work, "channels_last")
    machine.say(f"PyTorch's DDP, channels-last: {theirs:.3f} ms, so Sluice is {theirs / ours:.2f}x")


def scaling(quick: bool) -> list[Check]:
    works = dict.fromkeys(resnet(batch, "bf16", quick) for batch in (LARGE_BATCH, 16))
    return [Check(f"{work}, on all GPUs", partial(on_all_gpus, one=work), seconds=230) for work in works]
