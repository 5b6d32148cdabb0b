"""Writes expected.safetensors: PyTorch's cross-entropy with label smoothing, and its gradient."""

import pathlib

import safetensors.torch
import torch

torch.manual_seed(0)
logits = (3 * torch.randn(5, 7)).requires_grad_()
targets = torch.tensor([6, -100, 0, 3, -100])
tensors = {"logits": logits.detach(), "targets": targets}
for smoothing in ("0.1", "1"):
    loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=float(smoothing))
    tensors[f"loss {smoothing}"] = loss.detach()
    tensors[f"gradient {smoothing}"] = torch.autograd.grad(loss, logits)[0]
safetensors.torch.save_file(tensors, pathlib.Path(__file__).with_name("expected.safetensors"))
