"""Records what PyTorch's autocast and GradScaler do with the cases of the tests beside this file.

tools/pytorch --onnx test/job/precision/make_expected.py
"""

import pathlib
import runpy

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

HERE = pathlib.Path(__file__).parent
noise = runpy.run_path(str(HERE.parent / "pytorch/make_expected.py"))["noise"]
STEPS = 3


def labels(name, shape):
    return ((noise(name, shape) + 1) * 5).long()


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.conv3 = nn.Conv2d(8, 16, 3, stride=2)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = functional.max_pool2d(torch.relu(self.bn1(self.conv1(x))), 2)
        x = torch.relu(self.bn2(self.conv2(x)) + x)
        return self.head(torch.tanh(self.conv3(x)).mean((2, 3)))


def conv_net():
    model = ConvNet()
    return model, lambda step: (model(noise(f"x{step}", (15, 3, 12, 12)).float()), labels(f"y{step}", (15,)))


def gpt2():
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 12, "vocab_size": 10}
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts))
    return model, lambda step: (
        model(labels(f"x{step}", (5, 12))).logits.flatten(0, 1),
        labels(f"y{step}", (60,)),
    )


def train(make, dtype):
    """The losses, and the change of all parameters as one vector."""
    model, forward = make()
    with torch.no_grad():
        for name, value in model.named_parameters():
            value.copy_(noise(name, value.shape) / 4 + (value.dim() == 1 and name.endswith("weight")))
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            losses.append(functional.cross_entropy(*forward(step)))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() in (1, 65536), "a step was skipped"
    return torch.stack(losses).detach(), nn.utils.parameters_to_vector(model.parameters()).detach() - start


def scale_changes():
    """Each step whose scale differs from the one before, and that scale."""
    weight = nn.Parameter(torch.ones(1, 1))
    optimizer = torch.optim.SGD([weight], 1e-3)
    scaler = torch.amp.GradScaler("cpu")
    changes = [(0, scaler.get_scale())]
    for step in range(2110):
        if scaler.get_scale() != changes[-1][1]:
            changes.append((step, scaler.get_scale()))
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            gain = {40: float("nan"), 100: 4, 2105: 8, 2106: 8}.get(step, 1)
            loss = (torch.ones(1, 1) @ weight).float().sum() * gain
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return {"scale_changes": torch.tensor(changes), "scaled_weight": weight.detach()}


def main():
    tensors = scale_changes()
    for make in (conv_net, gpt2):
        losses, update = train(make, None)
        tensors[f"{make.__name__}.losses"] = losses
        for name, dtype in (("bf16", torch.bfloat16), ("f16", torch.float16)):
            error = (train(make, dtype)[1] - update).norm() / update.norm()
            tensors[f"{make.__name__}.{name}_error"] = error
    save_file(tensors, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
