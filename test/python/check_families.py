"""Trains models of torchvision, timm and transformers through sluice.compile, beside PyTorch.

    tools/pytorch --sluice test/python/check_families.py [NAME...]

Each has its default settings but for its size, and is first exported and checked with those. Then, with its
random layers' rates at 0, three steps of SGD must follow PyTorch's in f64: losses to 1e-3, and the whole
state to 2% of how far it moved. A model whose own steps in PyTorch change as much from a nudge is only called
chaotic.
"""

import copy
import sys
import tempfile
import time

import sluice
import timm
import torch
import torchvision
import transformers
from models import VqVae
from torch.nn import functional

BATCH, CLASSES, WORDS, STEPS = 6, 10, 99, 3
SGD = {"lr": 0.002, "momentum": 0.9}
TEXT = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def images(size):
    return lambda: {"input": torch.randn(BATCH, 3, size, size), "target": torch.randint(CLASSES, (BATCH,))}


def from_torchvision(name, size=64):
    return lambda: torchvision.models.get_model(name, num_classes=CLASSES), images(size)


def from_timm(name, size=64, **sizes):
    return lambda: timm.create_model(name, num_classes=CLASSES, **sizes), images(size)


def texts():
    ids = torch.randint(4, WORDS, (BATCH, 12))
    mask = torch.arange(12) < torch.randint(6, 13, (BATCH, 1))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def from_transformers(head, kind, batch, **sizes):
    auto = getattr(transformers, f"AutoModelFor{head}")
    return lambda: auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)), batch


def classifier(kind, **sizes):
    def batch():
        return texts() | {"target": torch.randint(2, (BATCH,))}

    return from_transformers("SequenceClassification", kind, batch, **TEXT, **sizes)


def decoder(kind, **sizes):
    def batch():
        return texts() | {"target": torch.randint(WORDS, (BATCH, 12))}

    return from_transformers("CausalLM", kind, batch, **TEXT, **sizes)


def translations():
    return texts() | {
        "decoder_input_ids": torch.randint(WORDS, (BATCH, 7)),
        "target": torch.randint(WORDS, (BATCH, 7)),
    }


def pixels():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32), "target": torch.randint(2, (BATCH,))}


MODELS = {
    "resnet18": from_torchvision("resnet18"),
    "googlenet": from_torchvision("googlenet"),
    "efficientnet_b0": from_torchvision("efficientnet_b0"),
    "mobilenet_v3_small": from_torchvision("mobilenet_v3_small"),
    "shufflenet_v2": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "convnext_tiny": from_torchvision("convnext_tiny", 32),
    "swin_v2_t": from_torchvision("swin_v2_t", 32),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224", 56, img_size=56, embed_dim=24, depths=(2, 2), num_heads=(2, 4)
    ),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64, depth=3),
    "mixer": from_timm("mixer_s16_224", 32, img_size=32),
    "regnety": from_timm("regnety_002"),
    "convnextv2": from_timm("convnextv2_atto"),
    "poolformer": from_timm("poolformer_s12", 32),
    "nfnet": from_timm("test_nfnet"),
    "mobilevit": from_timm("mobilevit_xxs"),
    "bert": classifier("bert", intermediate_size=64),
    "roberta": classifier("roberta", intermediate_size=64),
    "distilbert": classifier("distilbert", hidden_dim=64),
    "albert": classifier("albert", intermediate_size=64),
    "gpt2": decoder("gpt2"),
    "llama": decoder("llama", intermediate_size=64),
    "qwen3": decoder("qwen3", intermediate_size=64, num_key_value_heads=2, head_dim=8),
    "opt": decoder("opt", ffn_dim=64, word_embed_proj_dim=32),
    "t5": from_transformers(
        "Seq2SeqLM", "t5", translations, vocab_size=WORDS, d_model=32, d_ff=64, d_kv=8, num_layers=2
    ),
    "dinov2": from_transformers("ImageClassification", "dinov2", pixels, **TEXT, image_size=32, patch_size=8),
    "vq_vae": (VqVae, lambda: {"input": torch.randn(BATCH, 3, 8, 8)}),
}


def without_randomness(model):
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(module, name, 0.0)


def loss_in_pytorch(model, batch):
    inputs = {
        name: x.double() if x.is_floating_point() else x for name, x in batch.items() if name != "target"
    }
    outputs = model(inputs["input"]) if "input" in inputs else model(**inputs)
    if "target" not in batch:
        return outputs["loss"]
    logits = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    return functional.cross_entropy(logits.flatten(0, -2), batch["target"].flatten())


def flat(state):
    return torch.cat(
        [tensor.double().flatten() for name, tensor in state.items() if "num_batches" not in name]
    )


def in_pytorch(model, batches, nudge):
    reference = copy.deepcopy(model).double()
    for parameter in reference.parameters():
        parameter.data.mul_(1 + nudge * torch.randn_like(parameter))
    optimizer = torch.optim.SGD(reference.parameters(), **SGD)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_in_pytorch(reference, batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach(), flat(reference.state_dict())


def check(name):
    torch.manual_seed(0)
    make, draw = MODELS[name]
    model, batches = make().train(), [draw() for _ in range(STEPS)]
    with tempfile.TemporaryDirectory() as folder:
        sluice.export(
            model, {key: x for key, x in batches[0].items() if key != "target"}, f"{folder}/model.onnx"
        )

    without_randomness(model)
    output = "logits" if isinstance(model, transformers.PreTrainedModel) else "output"
    loss = (
        {"kind": "cross_entropy", "output": output}
        if "target" in batches[0]
        else {"kind": "model", "output": "loss"}
    )
    program = sluice.compile(model, batches[0], loss=[loss], optimizer={"sgd": SGD})
    losses, state = in_pytorch(model, batches, nudge=0)

    def distances(other_losses, other_state):
        moved = (state - flat(model.state_dict())).norm()
        return float((other_losses / losses - 1).abs().max()), float((other_state - state).norm() / moved)

    own_losses = torch.stack([program.step(**batch)["loss"] for batch in batches])
    trained = copy.deepcopy(model)
    trained.load_state_dict(program.weights())
    worst, drift = distances(own_losses, flat(trained.state_dict()))
    text = f"losses within {worst:.1e}, the state within {drift:.1e}"
    if worst < 1e-3 and drift < 0.02:
        return "ok", text
    own_worst, own_drift = distances(*in_pytorch(model, batches, nudge=1e-6))
    verdict = "chaotic" if worst < 4 * own_worst and drift < 4 * own_drift else "FAILED"
    return verdict, f"{text}; nudged by 1e-6, PyTorch's are within {own_worst:.1e} and {own_drift:.1e}"


def main():
    failed = 0
    for name in sys.argv[1:] or MODELS:
        start = time.monotonic()
        try:
            verdict, text = check(name)
        except sluice.Error as error:
            verdict, text = "FAILED", str(error)
        failed += verdict == "FAILED"
        print(f"{name}: {verdict}: {text} ({time.monotonic() - start:.0f} s)", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
