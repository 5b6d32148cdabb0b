"""Exports torchvision, timm and transformers models, and compares Sluice with PyTorch on them.

    tools/pytorch --onnx test/job/onnx/check_models.py FOLDER [--train] [--only NAME...]

Outputs must match to 1e-3 of their scale, from both exporters, at another batch size than the export's. With
--train, three SGD steps on 1 and 2 ranks must match PyTorch's in f64: losses to 1e-3, and weights to 2% of
their update. Exports and PyTorch's results are kept in FOLDER for the next run. Exits with 1 on a mismatch.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile
import warnings

import onnxruntime
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file

SIZE = 64
CLASSES = 10
STEPS = 3
BATCH = 6
SGD = {"lr": 0.002, "momentum": 0.9}
RECIPE = {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE}


def vision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=CLASSES, **options)


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=CLASSES, **options)


class Language(torch.nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        import transformers  # Slow, and few models need it.

        sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes, **options)
        self.body = transformers.AutoModel.from_config(config)

    def forward(self, tokens):
        return self.body(input_ids=tokens, attention_mask=tokens > 5).last_hidden_state[:, -1]


MODELS = {
    "resnet18": vision("resnet18", zero_init_residual=True),
    "squeezenet": vision("squeezenet1_1"),
    "googlenet": vision("googlenet", aux_logits=False, init_weights=False),
    "densenet": lambda: torchvision.models.DenseNet(16, (2, 3, 4, 2), num_classes=CLASSES),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "mobilenet_v2": vision("mobilenet_v2", width_mult=0.5),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "regnet": vision("regnet_y_400mf"),
    "vit": lambda: torchvision.models.VisionTransformer(SIZE, 16, 2, 4, 64, 128, num_classes=CLASSES),
    "swin": lambda: torchvision.models.SwinTransformer(
        [4, 4], 24, [2, 2], [2, 4], [7, 7], num_classes=CLASSES
    ),
    "efficientnet": from_timm("tf_efficientnet_b0"),
    "convnext": from_timm("convnext_atto"),
    "resnest": from_timm("resnest14d"),
    "nfnet": from_timm("test_nfnet"),
    "deit": from_timm("deit_tiny_distilled_patch16_224", img_size=SIZE, depth=2),
    "mixer": lambda: timm.models.MlpMixer(CLASSES, SIZE, num_blocks=2, embed_dim=64),
    "poolformer": lambda: timm.models.MetaFormer(
        num_classes=CLASSES, depths=(1, 1, 2, 1), dims=(16, 32, 48, 64)
    ),
    "mobilevit": from_timm("mobilevit_xxs"),
    "xcit": from_timm("xcit_nano_12_p16_224", depth=2),
    "bert": lambda: Language("bert", intermediate_size=64),
    "gpt2": lambda: Language("gpt2"),
    "llama": lambda: Language("llama", intermediate_size=64),
}
TRAINED = ["resnet18", "mobilenet_v3", "densenet", "convnext", "vit", "swin"]


def samples(model, count):
    return (
        torch.randint(99, (count, 12)) if isinstance(model, Language) else torch.randn(count, 3, SIZE, SIZE)
    )


@torch.no_grad()
def build(name):
    """A model whose every weight matters, with the statistics of real activations and no randomness."""
    torch.manual_seed(0)
    model = MODELS[name]()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout | torchvision.ops.StochasticDepth):
            module.p = 0.0
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.squeeze().dim() < 2 else 0.01)
    torch.optim.swa_utils.update_bn([samples(model, 16)], model)
    return model.eval()


def export(model, path, dynamic=True, **options):
    if dynamic and options["dynamo"]:
        options["dynamic_shapes"] = ({0: torch.export.Dim.DYNAMIC},)
    elif dynamic:
        options["dynamic_axes"] = {"input": {0: "batch"}}
    example = (samples(model, 2 if dynamic else 1),)
    # With gradients on, attention layers do not take a fused path that cannot be exported.
    torch.onnx.export(
        model, example, path, input_names=["input"], output_names=["output"], verbose=False, **options
    )


def runs_right(path, inputs, expected):
    try:
        (output,) = onnxruntime.InferenceSession(path).run(None, {"input": inputs.numpy()})
    except Exception:  # Its errors have no other common base.
        return False
    return (torch.from_numpy(output) - expected).abs().max() < 1e-3 * expected.abs().max()


def sluice(args, *command):
    result = subprocess.run([args.sluice, *command], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stderr.strip())


def check_outputs(args, name, variant, scratch):
    folder = args.folder / f"{name}.{variant}"
    if not (folder / "output.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = build(name)
        inputs = samples(model, 3)
        expected = model(inputs).detach().contiguous()
        export(model, folder / "model.onnx", dynamic=variant != "fixed", dynamo=variant == "dynamo")
        # The newer exporter's optimiser can give two convolutions one bias, and so another model.
        if variant == "dynamo" and not runs_right(folder / "model.onnx", inputs, expected):
            print(f"{name}: ONNX Runtime rejects or miscomputes the export; trying optimize=False")
            export(model, folder / "model.onnx", dynamo=True, optimize=False)
        save_file({"input": inputs}, folder / "input.safetensors")
        save_file({"output": expected}, folder / "output.safetensors")
    result = scratch / "output.safetensors"
    sluice(args, "infer", folder / "model.onnx", "--input", folder / "input.safetensors", "--output", result)
    expected = load_file(folder / "output.safetensors")["output"]
    error = float((load_file(result)["output"] - expected).abs().max() / expected.abs().max())
    # A model that ignored its input would prove nothing.
    spread = float(expected.std(dim=0).mean() / expected.abs().max())
    return error < 1e-3 < spread, f"outputs differ by {error:.1e} of their scale, and samples by {spread:.1e}"


def record_training(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    export(model.train(), folder / "model.onnx", **RECIPE)
    # Tracing in training mode has moved the running statistics, in the model and in the file alike.
    start = {key: value.clone() for key, value in model.state_dict().items()}
    data = {"input": samples(model, STEPS * BATCH), "target": torch.randint(CLASSES, (STEPS * BATCH,))}
    optimizer = torch.optim.SGD(model.double().train().parameters(), **SGD)
    losses = []
    for images, labels in zip(data["input"].chunk(STEPS), data["target"].chunk(STEPS), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images.double()), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    save_file(data, folder / "data.safetensors")
    torch.save((start, model.state_dict(), losses), folder / "expected.pt")


def check_training(args, name, ranks, scratch):
    folder = args.folder.resolve() / f"{name}.train"
    if not (folder / "expected.pt").exists():
        record_training(build(name), folder)
    model = build(name)
    trained = [key for key, _ in model.named_parameters() if not key.endswith((".weight", ".bias"))]
    job = {
        "model": {"onnx": {"path": str(folder / "model.onnx"), "train": trained}},
        "data": {
            "train": {"tensors": {"path": str(folder / "data.safetensors")}},
            "batch": BATCH,
            "shuffle": False,
        },
        "optimizer": {"sgd": SGD},
        "steps": STEPS,
        "launch": {"nproc_per_node": ranks},
        "parallel": {"sync_batch_norm": True},
    }
    (scratch / "job.json").write_text(json.dumps(job))
    sluice(args, "run", scratch / "job.json", "--out", scratch / "out")
    rows = map(json.loads, (scratch / "out/metrics.jsonl").read_text().splitlines())
    weights = load_file(scratch / "out/model.safetensors")

    start, end, losses = torch.load(folder / "expected.pt")
    model.load_state_dict(weights, strict=True)
    loss_error = max(abs(row["loss"] - loss) for row, loss in zip(rows, losses, strict=True))
    # Rounding to f32 is no error, even where it is much of a tiny update.
    errors = {
        key: float(
            ((weights[key] - end[key]).norm() - 2e-7 * end[key].norm()).clamp(min=0)
            / (end[key] - start[key]).norm().clamp(min=1e-30)
        )
        for key in weights
        if end[key].is_floating_point()
    }
    worst = max(errors, key=errors.get)
    report = f"losses differ by {loss_error:.1e}, and weights by {errors[worst]:.3%} of the update ({worst})"
    return loss_error < 1e-3 and errors[worst] < 0.02, report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--only", nargs="+", choices=MODELS)
    variants = ["legacy", "dynamo", "fixed"]
    parser.add_argument(
        "--variants", nargs="+", choices=variants, default=variants[:2], help="fixed: batch 1"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    check = check_training if args.train else check_outputs
    failures = 0
    for name in args.only or (TRAINED if args.train else MODELS):
        for variant in (1, 2) if args.train else args.variants:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    matches, report = check(args, name, variant, pathlib.Path(scratch))
                except RuntimeError as error:
                    matches, report = False, str(error)[:400]
            print(f"{'ok  ' if matches else 'FAIL'} {name} ({variant}): {report}", flush=True)
            failures += not matches
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
