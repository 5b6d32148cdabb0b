"""Trains the cases of pytorch_test.cc in PyTorch, in f64, and writes expected.safetensors beside this file.

    tools/pytorch --onnx test/job/pytorch/make_expected.py

Weights and batches are a hash of their names, which the test computes too, so only results are stored.
"""

import math
import pathlib

import numpy as np
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

SAMPLES = 24  # Stored for each tensor.


def fnv(text):
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def noise(name, shape):
    """Values in [-1, 1) that f32 holds exactly: SplitMix64 from the name's hash."""
    x = np.uint64(fnv(name)) + np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((x >> np.uint64(40)).astype(np.float64) / 2**23 - 1).reshape(shape)


def first_value(name, default):
    if default.dim() >= 2:
        return (noise(name, default.shape) * math.sqrt(3 / default[0].numel())).float()
    if name.endswith("bias"):
        return (noise(name, default.shape) / 8).float()
    # Scales stay zero where the model starts them so; statistics stay as they are.
    return (default * (1 + noise(name, default.shape) / 4)).float() if name.endswith("weight") else default


class PerRankBatchNorm(nn.BatchNorm2d):
    """What two DDP ranks compute, with their running statistics averaged by their sample counts."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        shares = x.tensor_split(2)
        with torch.no_grad():
            self.running_mean.lerp_(x.mean((0, 2, 3)), self.momentum)
            self.running_var.lerp_(sum(s.var((0, 2, 3)) * len(s) for s in shares) / len(x), self.momentum)
            self.num_batches_tracked += 1
        return torch.cat([functional.batch_norm(s, None, None, self.weight, self.bias, True) for s in shares])


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)
        self.mix = nn.Parameter(torch.empty(6, 8))
        self.inner = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 10, bias=False)

    def forward(self, x):
        x = functional.max_pool2d(torch.tanh(self.conv(x)), 2, 1)
        x = functional.interpolate(functional.interpolate(x, scale_factor=2), scale_factor=1.7)
        x = functional.interpolate(torch.relu(x) ** 2, (5, 3))
        x = x.reshape(len(x), 6, -1).permute(0, 2, 1) @ self.mix
        x = x * torch.sigmoid(self.inner(x)) + torch.softmax(x, 1) - torch.cos(x) / (2 + torch.sin(x))
        x = torch.where(x < 0.25, torch.sqrt(x.abs() + 1), torch.log(torch.exp(x) + 1) ** 1.5)
        x = x[:, 1:5].amax(1) + x.mean(1) - torch.minimum(x.sum(1), x.new_tensor(9)) / 8
        return self.head(torch.relu(self.norm(x - x.mean(0) / 2)))


class Gpt2(transformers.GPT2LMHeadModel):
    def __init__(self):
        sizes = {"n_layer": 2, "n_head": 3, "n_embd": 18, "n_positions": 13, "vocab_size": 11}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        super().__init__(transformers.GPT2Config(**sizes, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0))

    def forward(self, tokens):
        return super().forward(tokens).logits


class EveryTransformerLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 12)
        self.rms = nn.RMSNorm(12, eps=0.1)
        self.norm = nn.LayerNorm(12, eps=0.2, bias=False)
        self.head = nn.Linear(12, 10)

    def forward(self, tokens):
        x = self.table(tokens)
        q, k, v = (
            y.unflatten(2, (2, 6)).transpose(1, 2)
            for y in (self.rms(x), self.norm(x)[:, :3], functional.layer_norm(x, (12,))[:, 2:])
        )
        y = functional.scaled_dot_product_attention(q, k, v, scale=0.7).transpose(1, 2).flatten(2)
        return self.head(functional.gelu(y) + functional.rms_norm(x, (12,), eps=2**-23))


def vit():
    sizes = {"embed_dim": 18, "depth": 2, "num_heads": 3, "mlp_ratio": 2.6}
    return timm.models.VisionTransformer(img_size=12, patch_size=4, in_chans=2, num_classes=10, **sizes)


def mlp():
    return nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 10))


def labels(name, shape):
    return ((noise(name, shape) + 1) * 5).long()


def weights_of(model):
    """Without the second name of GPT-2's embedding."""
    return {name: value for name, value in sorted(model.state_dict().items()) if name != "lm_head.weight"}


def train(
    model, shape, make_optimizer, *, steps=3, factor=lambda _: 1, clip=None, frozen="?", mse=False, ids=False
):
    for name, value in weights_of(model).items():
        value.copy_(first_value(name, value))
    model.double()
    start = {name: value.clone() for name, value in weights_of(model).items()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    for name, module in model.named_modules():
        module.training = not name.startswith(frozen)
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def loss_of(step):
        output = model((labels if ids else noise)(f"x{step}", shape))
        if mse:
            return functional.mse_loss(output, noise(f"y{step}", output.shape))
        return functional.cross_entropy(
            output.flatten(0, -2), labels(f"y{step}", output.shape[:-1]).flatten()
        )

    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(step))
        losses[-1].backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        schedule.step()
    model.eval()
    losses.append(loss_of(steps))

    updates = [(value - start[name]).double().flatten() for name, value in weights_of(model).items()]
    return {
        "losses": torch.stack(losses).detach(),
        "updates": torch.stack([u[torch.arange(SAMPLES) * 7919 % len(u)] for u in updates]).float(),
        "largest": torch.stack([u.abs().max() for u in updates]).float(),
        "norms": torch.stack([u.norm() for u in updates]).float(),
    }


def sgd(**options):
    return lambda parameters: torch.optim.SGD(parameters, **options)


def resnet(depth, **options):
    return getattr(torchvision.models, f"resnet{depth}")(zero_init_residual=True, **options)


def cosine(step):
    return (step + 1) / 3 if step < 3 else (1 + math.cos(math.pi * (step - 3) / 9)) / 2


def main():
    cases = {
        "resnet18": train(
            resnet(18, num_classes=10),
            (7, 3, 45, 70),
            sgd(lr=0.01, momentum=0.9, weight_decay=0.01, nesterov=True),
        ),
        "resnet50": train(resnet(50, num_classes=10), (5, 3, 64, 64), sgd(lr=0.002, momentum=0.9)),
        "per_rank_norm": train(
            resnet(18, num_classes=10, norm_layer=PerRankBatchNorm),
            (7, 3, 64, 40),
            sgd(lr=0.01),
            frozen="layer1.",
        ),
        "every_op": train(EveryOp(), (7, 4, 9, 8), sgd(lr=0.1, momentum=0.5)),
        "gpt2": train(Gpt2(), (7, 11), sgd(lr=0.1, momentum=0.9), ids=True),
        "vit": train(vit(), (7, 2, 12, 12), sgd(lr=0.05, momentum=0.9)),
        "transformer_layers": train(EveryTransformerLayer(), (7, 5), sgd(lr=0.1), ids=True),
        "adamw": train(
            mlp(),
            (7, 12),
            lambda p: torch.optim.AdamW(p, 0.05, (0.8, 0.99), weight_decay=0.3),
            steps=12,
            factor=cosine,
        ),
        "rmsprop": train(mlp(), (7, 12), lambda p: torch.optim.RMSprop(p, eps=1e-3)),
        "centered_rmsprop": train(
            mlp(),
            (7, 12),
            lambda p: torch.optim.RMSprop(
                p, alpha=0.9, eps=1e-3, weight_decay=0.1, momentum=0.5, centered=True
            ),
        ),
        "clipped": train(
            mlp(), (7, 12), sgd(lr=1), steps=6, factor=lambda t: 0.5 ** (t // 2), clip=0.1, mse=True
        ),
    }
    tensors = {f"{case}.{key}": value for case, results in cases.items() for key, value in results.items()}
    for depth in (18, 34, 50, 101, 152):
        weights = sorted(resnet(depth).state_dict().items())
        listing = "".join(f"{name}{list(value.shape)}".replace(" ", "") for name, value in weights)
        tensors[f"names{depth}"] = torch.tensor(fnv(listing) >> 1)
    save_file(tensors, pathlib.Path(__file__).with_name("expected.safetensors"))


if __name__ == "__main__":
    main()
