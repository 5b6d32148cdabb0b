"""Times a training step of GPT-2 or Qwen2.5 in PyTorch, and prints the result as `sluice bench` does.

The step is forward, cross-entropy, backward and AdamW, on a random batch that is already on the device.
GPT-2 computes what Hugging Face's does, with PyTorch's own kernels for attention and GELU. Qwen is the
model in transformers.
"""

import argparse
import json
from collections.abc import Callable

import torch
from pytorch_step import compiled_graphs, make_pacer, print_report, set_up_inductor, time_steps, use_device
from torch import nn
from torch.nn import functional

# A model, and how to get its logits from tokens.
Decoder = tuple[nn.Module, Callable[[torch.Tensor], torch.Tensor]]
GPT2 = {"layers": 12, "heads": 12, "width": 768, "context": 1024, "vocab": 50257, "dropout": 0}


def make_block(width: int) -> nn.ModuleDict:
    mlp = [nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)]
    return nn.ModuleDict(
        {
            "qkv": nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            "proj": nn.Linear(width, width),
            "mlp": nn.Sequential(nn.LayerNorm(width), *mlp),
        }
    )


def gpt2(args: argparse.Namespace) -> Decoder:
    model = nn.ModuleDict(
        {
            "wte": nn.Embedding(args.vocab, args.width),
            "wpe": nn.Embedding(args.context, args.width),
            "blocks": nn.ModuleList(make_block(args.width) for _ in range(args.layers)),
            "norm": nn.LayerNorm(args.width),
        }
    )
    # With the default, most probabilities would be subnormal numbers, which are slow.
    for weight in model.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.02)
    drop = nn.Dropout(args.dropout)

    def logits_of(tokens: torch.Tensor) -> torch.Tensor:
        x = drop(model.wte(tokens) + model.wpe.weight[: tokens.shape[1]])
        for block in model.blocks:
            q, k, v = (
                part.unflatten(2, (args.heads, -1)).transpose(1, 2)
                for part in block.qkv(x).split(x.shape[2], 2)
            )
            y = functional.scaled_dot_product_attention(q, k, v, dropout_p=args.dropout, is_causal=True)
            x = x + drop(block.proj(y.transpose(1, 2).flatten(2)))
            x = x + drop(block.mlp(x))
        return functional.linear(model.norm(x), model.wte.weight)

    return model, logits_of


def qwen(args: argparse.Namespace) -> Decoder:
    import transformers

    config = transformers.Qwen2Config(
        num_hidden_layers=args.layers,
        num_attention_heads=args.heads,
        num_key_value_heads=args.kv_heads,
        hidden_size=args.width,
        intermediate_size=args.mlp_width,
        vocab_size=args.vocab,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.Qwen2ForCausalLM(config)
    return model, lambda tokens: model(tokens).logits


MODELS = {"gpt2": gpt2, "qwen": qwen}


def make_step(args: argparse.Namespace) -> Callable[[], object]:
    model, logits_of = MODELS[args.model](args)
    model.to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=None if args.mode == "eager" else True)
    tokens, targets = torch.randint(args.vocab, (2, args.batch, args.length), device=args.device)

    def loss(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits_of(tokens).flatten(0, 1), targets.flatten())

    forward = torch.compile(loss, dynamic=False, fullgraph=True) if args.mode == "compile" else loss
    if args.precision == "bf16":
        forward = torch.autocast(args.device, torch.bfloat16)(forward)
    pace = make_pacer(args.device)

    def train() -> None:
        optimizer.zero_grad()
        forward(tokens, targets).backward()
        optimizer.step()
        pace()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "--sizes", type=json.loads, default={}, help="the model's keys in a job file, as JSON"
    )
    parser.add_argument("--mode", choices=("eager", "fused", "compile"), required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    for name in ("--batch", "--length", "--threads"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--steps", type=int, required=True, help="0 takes one step, untimed, to fill caches")
    args = parser.parse_args()
    vars(args).update(GPT2 | args.sizes)
    gpu = use_device(args.device, args.threads)
    if args.mode == "compile":
        set_up_inductor(args.threads)
    step_ms = time_steps(make_step(args), args.steps)
    print_report(step_ms, gpu, **(compiled_graphs() if args.mode == "compile" else {}))


if __name__ == "__main__":
    main()
