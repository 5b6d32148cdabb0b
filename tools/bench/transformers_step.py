"""Times a language model in transformers: a training step on --data, or else greedy generation."""

import argparse
import os
import time
from collections.abc import Callable

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers
from pytorch_step import make_pacer, print_report, time_steps, use_device
from safetensors.torch import load_file


def make_step(model: torch.nn.Module, args: argparse.Namespace) -> Callable[[], object]:
    model = (
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if args.lora else model
    ).train()
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True
    )
    data = load_file(args.data, device=args.device)
    pace = make_pacer(args.device)

    def train() -> None:
        optimizer.zero_grad()
        model(
            data["input"], labels=data["target"], shift_labels=data["target"], use_cache=False
        ).loss.backward()
        optimizer.step()
        pace()

    return train


class Clock:
    """A streamer, which gets the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generation(model: torch.nn.Module, args: argparse.Namespace) -> tuple[float, dict[str, float]]:
    prompt = (torch.arange(args.prompt_tokens, device=args.device) % 2)[None]
    for count in (2, args.max_tokens):
        clock = Clock()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            streamer=clock,
        )
    start, first, *later = clock.times
    each = (later[-1] - first) / len(later)
    return 1e3 * each, {"prompt_tokens_per_s": args.prompt_tokens / (first - start), "tokens_per_s": 1 / each}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--data")
    parser.add_argument("--lora", action="store_true")
    for name in ("--threads", "--steps", "--prompt-tokens", "--max-tokens"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    gpu = use_device(args.device, args.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    step_ms, rates = (
        (time_steps(make_step(model, args), args.steps), {}) if args.data else time_generation(model, args)
    )
    print_report(step_ms, gpu, transformers=transformers.__version__, **rates)


if __name__ == "__main__":
    main()
