"""Times SmolLM2-135M and a small Mixtral, in Sluice, transformers with PEFT, JAX and llama.cpp."""

import argparse
import tempfile
from pathlib import Path

from gpt2 import JAX, jax_headlines, jax_step
from harness import HERE, ROOT, Headline, output_of, print_table, script, sluice_bench, threads_per_rank
from turns import describe, take_turns

MODEL = ROOT / "examples/data/SmolLM2-135M-Instruct"
DEFAULTS = {"tokens": [(4, 256)], "steps": 3, "rounds": 2}
PROMPT_TOKENS, NEW_TOKENS = 256, 128
STEP_TARGET, GENERATION_TARGET = 2, 3
LLAMA_CPP = "llama.cpp"


def peer(args: argparse.Namespace, *words: object, model: Path = MODEL) -> list[str]:
    return script(
        "transformers_step.py", model, f"--device={args.device}", f"--threads={threads_per_rank()}", *words
    )


def write_batch(path: Path, batch: int, length: int, prompt: int) -> None:
    import torch
    from safetensors.torch import save_file

    tokens = torch.randint(10_000, (batch, length + 1), generator=torch.Generator().manual_seed(0))
    targets = tokens[:, 1:].clone()
    targets[:, :prompt] = -100
    save_file({"input": tokens[:, :-1].clone(), "target": targets}, path)


def write_mixtral(folder: Path) -> Path:
    """Mixtral 8x7B's proportions at an eighth of its width and depth, with random weights."""
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=10_000,
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        output_router_logits=True,
    )
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    return folder


def time_training(args: argparse.Namespace, folder: Path) -> list[Headline]:
    cases = {}
    mixtral = write_mixtral(folder / "mixtral")
    for batch, length in args.tokens:
        for targets, prompt in (("all", 0), ("half", length // 2)):
            data = folder / f"{batch}x{length}-{targets}.safetensors"
            write_batch(data, batch, length, prompt)
            settings = {
                "data.train.tensors.path": data,
                "data.batch": batch,
                "steps": args.steps,
                "device": args.device,
            }
            kinds = [("Full", MODEL, {}), ("LoRA", MODEL, {"model.lora": "{}"})]
            for kind, model, keys in kinds + ([] if prompt else [("Mixtral", mixtral, {})]):
                cases[f"{kind}, {batch} x {length}, {targets} of them targets"] = {
                    **(jax_step("llama", batch, length, args) if kind == "Full" and not prompt else {}),
                    "sluice": sluice_bench(
                        HERE / "language.yaml", {"model.weights": model} | settings | keys
                    ),
                    "transformers": peer(
                        args,
                        f"--data={data}",
                        f"--steps={args.steps}",
                        *(["--lora"] if keys else []),
                        model=model,
                    ),
                }
    results = take_turns("language", cases, args)
    print(f"A training step of SmolLM2-135M or Mixtral, AdamW, f32: the median of {args.steps} steps.")
    print(describe(results))
    rows = []
    for case, runs in results.items():
        ours, theirs = runs["sluice"], runs["transformers"]
        share = ours.median("peak_rss_mb") / theirs.median("peak_rss_mb")
        rows.append(
            [
                case,
                ours.step(0),
                theirs.step(0),
                ours.speedup(theirs, STEP_TARGET),
                f"{ours.median('peak_rss_mb'):.0f} MiB",
                f"{share:.0%}",
                runs[JAX].step(0) if JAX in runs else "",
            ]
        )
    print_table(["Step", "Sluice", "transformers", "Ratio", "Memory", "Of theirs", JAX], rows)
    return jax_headlines("SmolLM2", results)


def time_generation(args: argparse.Namespace) -> list[Headline]:
    lengths = [f"--prompt-tokens={PROMPT_TOKENS}", f"--max-tokens={NEW_TOKENS}"]
    contenders = {"sluice": sluice_bench(MODEL, {"device": args.device}, "--generate", *lengths)}
    contenders |= {
        f"transformers, {dtype}": peer(args, f"--dtype={dtype}", *lengths)
        for dtype in ("float32", "bfloat16")
    }
    if args.device == "cpu":
        contenders[LLAMA_CPP] = script(
            "llama_cpp_step.py", MODEL, f"--threads={threads_per_rank()}", *lengths
        )
    results = take_turns("generation", {"greedy": contenders}, args)
    print(f"Generating {NEW_TOKENS} tokens after {PROMPT_TOKENS}.\n{describe(results)}")
    ours = results["greedy"]["sluice"]
    rows = [
        [
            name,
            *(f"{runs.median(key):.0f}" for key in ("prompt_tokens_per_s", "tokens_per_s", "peak_rss_mb")),
            "" if runs is ours else ours.speedup(runs, None if name == LLAMA_CPP else GENERATION_TARGET),
        ]
        for name, runs in results["greedy"].items()
    ]
    print_table(["", "Prompt, tokens/s", "Then, tokens/s", "MiB", "Sluice's ratio"], rows)
    if (theirs := results["greedy"].get(LLAMA_CPP)) is None:
        return []
    prompts = ours.median("prompt_tokens_per_s") / theirs.median("prompt_tokens_per_s")
    return [
        Headline("SmolLM2 generation, bf16 weights", LLAMA_CPP, theirs.over(ours).median(), 1.1),
        Headline("Its prompt", "The same", prompts, 1.5),
    ]


def run(args: argparse.Namespace) -> list[Headline]:
    output_of([str(ROOT / "tools/setup/hub_model"), MODEL.name])
    with tempfile.TemporaryDirectory() as folder:
        return time_training(args, Path(folder)) + time_generation(args)
