"""Writes folders/: tiny models as timm and transformers save them, with an input and their own logits for it.

tools/pytorch --onnx test/job/finetuning/make_expected.py
"""

import pathlib

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file

FOLDER = pathlib.Path(__file__).parent / "folders"


@torch.no_grad()
def scrambled(model):
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    return model.eval()


def main():
    torch.manual_seed(0)
    images, ids = torch.randn(2, 3, 4, 4), torch.randint(5, (2, 4))

    sizes = {"img_size": 4, "patch_size": 2, "embed_dim": 12, "depth": 1, "mlp_ratio": 1, "num_classes": 3}
    model = scrambled(timm.create_model("vit_tiny_patch16_224", **sizes))
    timm.models.save_for_hf(model, FOLDER / "timm", model_args=sizes, safe_serialization=True)
    save_file({"input": images, "output": model(images)}, FOLDER / "timm/example.safetensors")

    config = transformers.ViTConfig(
        **{"image_size": 4, "patch_size": 2, "hidden_size": 12, "num_hidden_layers": 1, "num_labels": 3},
        **{"intermediate_size": 12, "num_attention_heads": 2, "layer_norm_eps": 0.1},
    )
    model = scrambled(transformers.ViTForImageClassification(config))
    config.save_pretrained(FOLDER / "vit")
    save_file(model.state_dict(), FOLDER / "vit/model.safetensors")  # Under the names that it has in memory.
    save_file({"input": images, "output": model(images).logits}, FOLDER / "vit/example.safetensors")

    config = transformers.GPT2Config(
        vocab_size=5, n_positions=4, n_embd=8, n_layer=1, n_head=2, layer_norm_epsilon=0.1
    )
    model = scrambled(transformers.GPT2LMHeadModel(config))
    model.save_pretrained(FOLDER / "gpt2")
    (FOLDER / "gpt2/generation_config.json").unlink()
    save_file({"input": ids, "output": model(ids).logits}, FOLDER / "gpt2/example.safetensors")

    make_llama()
    make_arrays()


def make_arrays():
    (FOLDER / "npy").mkdir(exist_ok=True)
    values = np.arange(24).reshape(4, 2, 3) / 8
    np.save(FOLDER / "npy/input.npy", values)
    np.save(FOLDER / "npy/target.npy", np.array([2, 0, 1, 1], np.int32))
    np.save(FOLDER / "npy/fortran.npy", np.asfortranarray(values))
    np.save(FOLDER / "npy/int16.npy", values.astype(np.int16))


def make_llama():
    """With its weights after three steps of SGD, under "trained." in the example."""
    config = transformers.LlamaConfig(
        **{"vocab_size": 6, "hidden_size": 16, "intermediate_size": 6, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.01, "rope_theta": 30.0},
        **{"tie_word_embeddings": True, "pad_token_id": 2},
    )
    model = scrambled(transformers.LlamaForCausalLM(config))
    model.save_pretrained(FOLDER / "llama")
    (FOLDER / "llama/generation_config.json").unlink()
    ids, targets = torch.randint(6, (2, 4, 5))
    example = {"input": ids.clone(), "target": targets.clone(), "output": model(ids).logits}
    optimizer = torch.optim.SGD(model.double().train().parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
    example |= {f"trained.{name}": weight.float() for name, weight in model.named_parameters()}
    save_file(example, FOLDER / "llama/example.safetensors")


if __name__ == "__main__":
    main()
