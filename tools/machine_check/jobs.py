"""Trains each family, optimizer and kind of parallelism on one batch, and generates, beside one CPU rank.

The test suite holds that rank to PyTorch and transformers.
"""

import json
import shutil
import string
import sys
import tempfile
from pathlib import Path

from machine import ROOT, Check, Machine, NotApplicableError, expect, sets

Keys = dict[str, object]

# What a loss may differ by in f32, and by how many times the CPU's own error in bf16.
ALLOWED, TIMES_THE_CPUS = 1e-3, 4
SIZES = {"layers": 4, "heads": 4, "width": 128, "vocab": 211}
LLAMA = SIZES | {"kv_heads": 2, "mlp_width": 256}
MODELS: dict[str, Keys] = {
    "MLP": {"mlp": {"widths": [32, 64, 64, 10]}},
    "GPT-2": {"gpt2": SIZES | {"context": 32}},
    "Llama": {"llama": LLAMA},
    "Mistral": {"llama": LLAMA | {"window": 9}},
    "Qwen": {"llama": LLAMA | {"qkv_bias": True, "qk_norm": True, "tied": True}},
    "Mixtral": {"llama": LLAMA | {"experts": 4, "balance": 0.02}},
    "Llama with LoRA": {"llama": LLAMA, "lora": {"targets": ["*_proj"]}},
    "BERT": {"bert": SIZES | {"mlp_width": 256, "context": 32, "classes": 5}},
}
# With the usual eps, a gradient that is 0 but for rounding would move its weight at full speed.
ADAM = {"lr": 0.003, "eps": 1e-3}
OPTIMIZERS: dict[str, Keys] = {
    "sgd": {"sgd": {"lr": 0.05, "momentum": 0.9}},
    "adam": {"adam": ADAM},
    "adamw": {"adamw": ADAM, "clip_norm": 1, "ema": 0.9},
    "rmsprop": {"rmsprop": ADAM},
    "lamb": {"lamb": ADAM | {"lr": 0.02}},
    "muon": {"adamw": ADAM, "groups": [{"match": ["*weight"], "muon": {"lr": 0.02}}]},
}


def train(machine: Machine, job: Keys, ranks: int, *settings: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "job.json"), Path(folder, "out")
        path.write_text(json.dumps(job))
        words = ["./sluice", "run", path, *sets(*settings), f"--nproc-per-node={ranks}", "--out", out]
        machine.run(*words, status=0, **machine.sharing(ranks))
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [float(row["loss"]) for row in rows if "loss" in row]


def job_of(model: str, optimizer: str) -> Keys:
    data = {"train": {"synthetic": {"shape": [32]}}, "batch": 8}
    return {
        "model": MODELS[model],
        "data": data,
        "optimizer": OPTIMIZERS[optimizer],
        "steps": 6,
        "threads": 1,
    }


def distance(found: list[float], truth: list[float]) -> float:
    return max(abs(ours - theirs) for ours, theirs in zip(found, truth, strict=True))


def like_the_cpu(model: str, optimizer: str = "adamw", ranks: int = 1, **parallel: object) -> Check:
    def check(machine: Machine) -> None:
        job = job_of(model, optimizer)
        truth = train(machine, job, 1, "device=cpu")
        rounding = distance(train(machine, job, 1, "device=cpu", "precision=bf16"), truth)
        for precision, allowed in (("f32", ALLOWED), ("bf16", max(ALLOWED, TIMES_THE_CPUS * rounding))):
            settings = (f"device={machine.device}", f"precision={precision}")
            error = distance(train(machine, job | {"parallel": parallel}, ranks, *settings), truth)
            expect(error <= allowed, f"in {precision} a loss differs by {error:.1e} (allowed {allowed:.1e})")
            expect(truth[0] - truth[-1] > 2 * allowed, "no training would pass too")

    layout = f", {ranks} ranks, {json.dumps(parallel)}" * (ranks > 1)
    return Check(f"{model}, {optimizer}{layout}, against one CPU rank", check, seconds=120 + 25 * ranks)


def same_bits(machine: Machine) -> None:
    job = job_of("GPT-2", "adamw") | {"parallel": {"fixed_shares": 4}, "device": machine.device}
    alone = train(machine, job, 1, "precision=bf16")
    for ranks, shard in ((2, "parameters"), (4, "none")):
        losses = train(machine, job, ranks, "precision=bf16", f"parallel.shard={shard}")
        expect(losses == alone, f"{ranks} ranks give other losses than one")


def generates(name: str, ranks: int) -> Check:
    def check(machine: Machine) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(ROOT / "test/job/language/folders" / name, Path(scratch, name)))
            letters = string.ascii_letters[: json.loads((folder / "config.json").read_text())["vocab_size"]]
            vocab = {letter: index for index, letter in enumerate(letters)}
            (folder / "tokenizer.json").write_text(
                json.dumps({"model": {"type": "BPE", "vocab": vocab, "merges": []}})
            )

            def texts(device: str, count: int) -> list[str]:
                words = ["./sluice", "generate", folder, "--prompt=d", "--prompt=hijkl", "--max-tokens=20"]
                words += [*sets(f"device={device}"), f"--nproc-per-node={count}"]
                lines = machine.run(*words, status=0, **machine.sharing(count)).splitlines()
                return [json.loads(line) for line in lines if line.startswith('"')]

            truth, found = texts("cpu", 1), texts(machine.device, ranks)
        expect(len(truth) == 2 and all(truth), f"the CPU's texts are {truth}")
        expect(found == truth, f"the texts are {found}, not {truth}")

    return Check(
        f"The folder {name} generates one CPU rank's text{f', on {ranks} ranks' * (ranks > 1)}", check
    )


def wheel(machine: Machine) -> None:
    installed = "import importlib.util; print(importlib.util.find_spec('sluice') is not None)"
    if "True" not in machine.run(sys.executable, "-I", "-c", installed):
        raise NotApplicableError("Sluice's wheel is not installed in this Python")
    machine.run(sys.executable, "-I", "tools/machine_check/with_wheel.py", machine.device)


CHECKS = [
    *(like_the_cpu(model) for model in MODELS),
    like_the_cpu("Mixtral", ranks=2, expert=2),
    like_the_cpu("Llama", ranks=2, context=2),
    like_the_cpu("Llama", ranks=2, tensor=2),
    like_the_cpu("Llama", ranks=2, pipeline=2, interleave=2, micro_batches=4),
    Check("GPT-2 with fixed_shares has the same bits on 1, 2 and 4 ranks", same_bits, seconds=240),
    *(like_the_cpu("MLP", optimizer) for optimizer in OPTIMIZERS if optimizer != "adamw"),
    generates("gpt2", 1),
    generates("mixtral", 1),
    generates("qwen2", 2),
    Check("The wheel trains a module on this device's tensors, as PyTorch does", wheel),
]
