"""Times a training step of GPT-2 124M in PyTorch, and prints the result as `sluice bench` does.

The step is forward, cross-entropy, backward and AdamW, in float32, on a random batch that is already on the
device. The model computes what Hugging Face's does, with PyTorch's own kernels for attention and GELU.
"""

import argparse
from collections.abc import Callable

import torch
from harness import median_step_ms
from pytorch_step import print_report, use_device
from torch import nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, CONTEXT, VOCAB = 12, 12, 768, 1024, 50257


def make_block() -> nn.ModuleDict:
    mlp = [nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)]
    return nn.ModuleDict(
        {
            "qkv": nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)),
            "proj": nn.Linear(WIDTH, WIDTH),
            "mlp": nn.Sequential(nn.LayerNorm(WIDTH), *mlp),
        }
    )


def make_model() -> nn.ModuleDict:
    model = nn.ModuleDict(
        {
            "wte": nn.Embedding(VOCAB, WIDTH),
            "wpe": nn.Embedding(CONTEXT, WIDTH),
            "blocks": nn.ModuleList(make_block() for _ in range(LAYERS)),
            "norm": nn.LayerNorm(WIDTH),
        }
    )
    # With the default, most probabilities would be subnormal numbers, which are slow.
    for weight in model.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.02)
    return model


def logits_of(model: nn.ModuleDict, tokens: torch.Tensor) -> torch.Tensor:
    x = model.wte(tokens) + model.wpe.weight[: tokens.shape[1]]
    for block in model.blocks:
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in block.qkv(x).split(WIDTH, 2))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + block.proj(y.transpose(1, 2).flatten(2))
        x = x + block.mlp(x)
    return functional.linear(model.norm(x), model.wte.weight)


def make_step(args: argparse.Namespace) -> Callable[[], object]:
    model = make_model().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True if args.mode == "fused" else None)
    tokens, targets = torch.randint(VOCAB, (2, args.batch, args.length), device=args.device)

    def train() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(logits_of(model, tokens).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        if args.device == "cuda":
            torch.cuda.synchronize()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=("eager", "fused"), required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    for name in ("--batch", "--length", "--threads", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    gpu = use_device(args.device, args.threads)
    print_report(median_step_ms(make_step(args), args.steps), gpu)


if __name__ == "__main__":
    main()
