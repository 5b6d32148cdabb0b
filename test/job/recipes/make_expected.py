"""Writes the models, data and PyTorch's results that the tests beside it read, into files/.

tools/pytorch --onnx test/job/recipes/make_expected.py

files/draws.safetensors is an input: the random numbers of the ConvNeXt recipe, which convnext_test.cc
writes anew whenever they have changed.
"""

import itertools
import pathlib

import timm
import torch
from safetensors.torch import load_file, save_file
from timm.loss import SoftTargetCrossEntropy
from timm.optim import Lamb, param_groups_weight_decay
from timm.utils import ModelEmaV2
from torch import nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

FILES = pathlib.Path(__file__).with_name("files")
STEPS = 4
BATCH = 8


def save(name, tensors):
    save_file(
        {key: value.detach().clone().contiguous() for key, value in tensors.items()},
        FILES / f"{name}.safetensors",
    )


def named(prefix, tensors):
    return {f"{prefix}/{key}": value.clone() for key, value in tensors.items()}


def export(name, model, inputs, outputs):
    torch.onnx.export(
        model, tuple(value[:2] for value in inputs.values()), FILES / f"{name}.onnx",
        input_names=list(inputs), output_names=outputs, dynamic_axes={key: {0: "batch"} for key in inputs},
        dynamo=False, do_constant_folding=False, training=torch.onnx.TrainingMode.PRESERVE,
    )  # fmt: skip


def train(model, optimizers, loss_of, factor=lambda step: 1.0, average=None):
    """Each step has all of the samples, in their order."""
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, factor) for optimizer in optimizers]
    losses, norms = [], []
    for step in range(STEPS):
        model.zero_grad()
        losses.append(loss_of(step))
        losses[-1].backward()
        norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
        for stepper in optimizers + schedules:
            stepper.step()
        if average:
            average.update(model)
    results = {"loss": torch.stack(losses), "grad_norm": torch.stack(norms)} | named(
        "model", model.state_dict()
    )
    return results | (named("model_ema", average.module.state_dict()) if average else {})


def convnext():
    model = timm.models.ConvNeXt(
        depths=(1, 1, 1, 1),
        dims=(4, 4, 8, 8),
        kernel_sizes=3,
        num_classes=6,
        drop_path_rate=0.6,
        ls_init_value=0.5,
    )
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    save("convnext.first", model.state_dict())
    # Coarse, so that the file is small.
    data = {"coarse": torch.randn(BATCH, 3, 8, 8), "target": torch.randint(6, (BATCH,))}
    images = data["coarse"].repeat_interleave(4, 2).repeat_interleave(4, 3)
    draws = load_file(FILES / "draws.safetensors")
    average = ModelEmaV2(model, decay=0.7)

    def partners(x):
        return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)

    def loss_of(step):
        for stage in range(1, 4):
            model.stages[stage].blocks[0].drop_path.forward = lambda x, kept=draws[f"kept{stage}"][step]: (
                x * kept.view(-1, 1, 1, 1)
            )
        share, (left, top, width, height) = draws["share"][step], draws["box"][step].tolist()
        if draws["cuts"][step]:
            mixed = images.clone()
            mixed[..., top : top + height, left : left + width] = partners(images)[
                ..., top : top + height, left : left + width
            ]
            assert abs(share - (1 - width * height / 32**2)) < 1e-6
        else:
            mixed = share * images + (1 - share) * partners(images)
        smooth = timm.data.mixup.one_hot(data["target"], 6, on_value=0.9 + 0.1 / 6, off_value=0.1 / 6)
        return SoftTargetCrossEntropy()(model(mixed), share * smooth + (1 - share) * partners(smooth))

    optimizer = torch.optim.AdamW(param_groups_weight_decay(model, 0.5), lr=4e-3, eps=1e-5)
    save("convnext", data | train(model, [optimizer], loss_of, average=average))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in ((3, 4), (4, 8), (12, 4)))
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        fine = functional.silu(self.blocks[0](x))
        coarse = functional.silu(self.blocks[1](functional.avg_pool2d(fine, 2)))
        joined = torch.cat([fine, functional.interpolate(coarse, scale_factor=2, mode="bilinear")], 1)
        return self.head(functional.silu(self.blocks[2](joined)))


def dice(logits, labels, ignore):
    counts = (labels != ignore).unsqueeze(1)
    guess = logits.softmax(1) * counts
    truth = functional.one_hot(labels * counts[:, 0], logits.shape[1]).movedim(-1, 1) * counts
    return (1 - (2 * (guess * truth).sum((2, 3)) + 1) / ((guess + truth).sum((2, 3)) + 1)).mean()


def unet():
    model = UNet()
    image, label = torch.randn(BATCH, 3, 6, 8), torch.randint(3, (BATCH, 6, 8))
    label[:3, :4] = 255
    export("unet", model, {"image": image}, ["logits"])
    save("unet.data", {"image": image, "label": label.to(torch.uint8)})
    average = ModelEmaV2(model, decay=0.5)

    def loss_of(network):
        logits = network(image)
        return functional.cross_entropy(
            logits, label, torch.tensor([1.0, 3, 0.5]), ignore_index=255
        ) + 2 * dice(logits, label, 255)

    def parameters(bias, head):
        return [
            p
            for name, p in model.named_parameters()
            if name.endswith("bias") == bias and (bias or name.startswith("head") == head)
        ]

    groups = [
        {"params": parameters(True, False), "weight_decay": 0},
        {"params": parameters(False, True), "lr": 0.06},
        {"params": parameters(False, False)},
    ]
    results = train(
        model, [Lamb(groups, lr=0.02, max_grad_norm=0.1)], lambda step: loss_of(model), average=average
    )
    guess, counts = model(image).argmax(1), label != 255
    overlaps = [
        ((guess == c) & (label == c)).sum() / (((guess == c) & counts) | (label == c)).sum() for c in range(3)
    ]
    figures = {
        "eval_loss": loss_of(model),
        "ema_eval_loss": loss_of(average.module),
        "accuracy": (guess == label).sum() / counts.sum(),
        "miou": torch.stack(overlaps).mean(),
        "count": counts.sum(),
    }
    save("unet", results | named("figures", figures))


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, padding=1))
        self.unused = nn.Conv2d(1, 1, 5)
        self.register_buffer(
            "grid", functional.affine_grid(torch.eye(2, 3)[None], (1, 1, 6, 6), align_corners=False)
        )

    def forward(self, first, second):
        flow = self.blocks(torch.cat([first, second], 1))
        warped = functional.grid_sample(second, self.grid + flow.permute(0, 2, 3, 1), align_corners=False)
        return flow, warped, (flow[..., 1:] - flow[..., :-1]).square(), self.unused(first)


def flow():
    model = Flow()
    data = {"first": torch.randn(BATCH, 1, 6, 6), "second": torch.randn(BATCH, 1, 6, 6)}
    export("flow", model, data, ["flow", "warped", "roughness", "spare"])
    motion = torch.randn(BATCH, 2, 6, 6)
    save("flow.data", data | {"motion": motion})

    def loss_of(step):
        flow, warped, roughness, _ = model(**data)
        return (
            functional.huber_loss(flow, motion, delta=0.5)
            + functional.l1_loss(warped, data["first"])
            + 0.1 * roughness.mean()
        )

    # One step of warm-up, and then a straight line to 0.
    save(
        "flow",
        train(
            model,
            [torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)],
            loss_of,
            lambda step: min(1, (STEPS - step) / (STEPS - 1)),
        ),
    )


def gpt2():
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=12,
            n_positions=6,
            n_embd=8,
            n_layer=2,
            n_head=2,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            initializer_range=0.3,
        )
    )
    save("gpt2.first", model.state_dict())
    tokens = torch.randint(12, (BATCH, 7))
    save("gpt2.data", {"input": tokens[:, :-1], "target": tokens[:, 1:]})
    matrices = [p for p in model.transformer.h.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    # PyTorch's Muon rounds to bf16 even in an f32 model, which would hide all but the grossest faults.
    torch.Tensor.bfloat16 = torch.Tensor.clone
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=3e-3, eps=1e-4)]

    def loss_of(step):
        return functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:])

    results = train(model, optimizers, loss_of)
    save("gpt2", results | named("figures", {"perplexity": loss_of(0).exp()}))


def layers():
    tensors = {}

    def record(name, function, module=None, **shapes):
        """Its result in f64, and the gradients of that one's dot product with dy."""
        inputs = {key: nn.Parameter(torch.randn(shape).double()) for key, shape in shapes.items()}
        y = function(**inputs)
        inputs |= dict(module.named_parameters()) if module else {}
        dy = torch.randn(y.shape)
        gradients = dict(zip(inputs, torch.autograd.grad(y, list(inputs.values()), dy.double()), strict=True))
        for key, value in (
            named("first", inputs) | named("gradient", gradients) | {"y": y, "dy": dy}
        ).items():
            tensors[f"{name}/{key}"] = value.float()

    lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True).double()
    gru = nn.GRU(3, 4, batch_first=True).double()

    def joined(output, *states):
        return torch.cat([output.flatten(1)] + [state.transpose(0, 1).flatten(1) for state in states], 1)

    def run_lstm(x, hidden, cell):
        output, states = lstm(x, (hidden, cell))
        return joined(output, *states)

    record("lstm", run_lstm, lstm, x=(2, 5, 3), hidden=(4, 2, 4), cell=(4, 2, 4))
    record("gru", lambda x: joined(*gru(x)), gru, x=(2, 4, 3))
    image = (2, 2, 5, 7)
    for flag in (False, True):
        record(
            f"pool{flag:d}",
            lambda x, flag=flag: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=flag),
            x=image,
        )
        record(
            f"resize{flag:d}",
            lambda x, flag=flag: functional.interpolate(x, (12, 3), mode="bilinear", align_corners=flag),
            x=image,
        )
    record("silu", lambda x: functional.silu(x * 10), x=(9,))
    record("detach", lambda x: x * x.detach().exp(), x=(5,))
    record(
        "bce",
        lambda x, t: functional.binary_cross_entropy_with_logits(x * 20, t.sigmoid()),
        x=(4, 8),
        t=(4, 8),
    )
    weights = torch.tensor([1, 3, 0.5]).double()
    labels = torch.tensor([[0, 2, 7, 1], [1, 7, 2, 2]])
    for smoothing, weighted in itertools.product((0, 1), repeat=2):
        options = {"weight": weights if weighted else None, "label_smoothing": smoothing / 5}
        record(
            f"labels{smoothing}{weighted}",
            lambda x, options=options: functional.cross_entropy(x, labels, ignore_index=7, **options),
            x=(2, 3, 4),
        )
        record(
            f"soft{smoothing}{weighted}",
            lambda x, t, options=options: functional.cross_entropy(x, t.softmax(1), **options),
            x=(2, 3, 4),
            t=(2, 3, 4),
        )
    save("layers", tensors)


for make in (unet, flow, gpt2, layers, convnext):
    torch.manual_seed(1)
    make()
