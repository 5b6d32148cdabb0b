"""Writes small Hugging Face folders, and what transformers and PEFT make of them, into folders/.

tools/pytorch --onnx test/job/language/make_expected.py
"""

import pathlib
import shutil
import tempfile

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

FOLDERS = pathlib.Path(__file__).with_name("folders")
STEPS, RATE, ROWS, LENGTH, VOCAB = 3, 0.1, 4, 12, 24
PROMPTS = [[3], [5, 1, 7, 2, 9], [i % 19 + 1 for i in range(21)]]
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
DECODER = SIZES | {"num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 24,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **DECODER, head_dim=8, attention_bias=True, mlp_bias=True, pad_token_id=2, rope_parameters=LLAMA3
    ),
    "mistral": transformers.MistralConfig(
        **DECODER,
        head_dim=4,
        sliding_window=3,
        rope_parameters={"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    ),
    "qwen2": transformers.Qwen2Config(
        **DECODER, tie_word_embeddings=True, use_sliding_window=True, sliding_window=4, max_window_layers=1
    ),
    "qwen3": transformers.Qwen3Config(**DECODER, head_dim=6),
    "gpt2": transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=8, n_layer=2, n_head=2, n_positions=40, bos_token_id=None, eos_token_id=None
    ),
    "bert": transformers.BertConfig(**SIZES, num_labels=3),
    "mixtral": transformers.MixtralConfig(
        **DECODER, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.3
    ),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **DECODER, head_dim=4, num_experts=8, num_experts_per_tok=3, moe_intermediate_size=4
    ),
}


def save(path, tensors):
    save_file({key: value.detach().clone().contiguous() for key, value in tensors.items()}, FOLDERS / path)


def named(prefix, tensors):
    return {f"{prefix}/{key}": value.clone() for key, value in tensors.items()}


def packed_batch():
    """Rows of documents, some of whose tokens are no targets."""
    lengths = [[12], [5, 7], [1, 8, 3], [6, 6]]
    tokens, targets = torch.randint(VOCAB, (2, ROWS, LENGTH))
    targets[torch.rand(ROWS, LENGTH) < 0.3] = -100
    return {
        "input": tokens,
        "target": targets,
        "position": torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths]),
    }


def loss_of_documents(model, data):
    """Each on its own, as if nothing were packed."""
    starts = (data["position"].flatten() == 0).nonzero().flatten()[1:]
    outputs = [model(tokens[None]) for tokens in data["input"].flatten().tensor_split(starts)]
    loss = functional.cross_entropy(torch.cat([each.logits[0] for each in outputs]), data["target"].flatten())
    if not getattr(model.config, "output_router_logits", False):
        return loss
    layers = tuple(map(torch.cat, zip(*(each.router_logits for each in outputs), strict=True)))
    balance = load_balancing_loss_func(layers, model.num_experts, model.num_experts_per_tok)
    return loss + model.router_aux_loss_coef * balance


def make_lopsided(model, data):
    """The first expert then gets every token, and the last one none."""
    model.model.embed_tokens.weight.data[:, 0] = 4
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[0] = 1
        layer.mlp.gate.weight.data[[0, -1], 0] = torch.tensor([1.5, -2])
    for logits in model(data["input"], output_router_logits=True).router_logits:
        chosen = logits.topk(model.num_experts_per_tok).indices
        assert (chosen == 0).any(1).all() and (chosen < model.num_experts - 1).all()


def labelled_batch():
    mask = torch.arange(LENGTH) < torch.tensor([12, 3, 7, 1])[:, None]
    return {
        "input": torch.randint(VOCAB, (ROWS, LENGTH)),
        "mask": mask.long(),
        "token_type": torch.randint(2, (ROWS, LENGTH)),
        "target": torch.tensor([0, 2, 1, 2]),
    }


def loss_of_labels(model, data):
    return model(
        data["input"], attention_mask=data["mask"], token_type_ids=data["token_type"], labels=data["target"]
    ).loss


def train(model, loss_of, data):
    """In evaluation mode, since the tests turn dropout off."""
    optimizer = torch.optim.SGD(model.eval().parameters(), lr=RATE)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss_of(model, data))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses)


def tune_adapters(model, name, loss_of, data):
    """From adapters that are not zero, so that both halves train at once."""
    task = "SEQ_CLS" if name == "bert" else "CAUSAL_LM"
    targets = {"qwen2": ["q_proj", "o_proj", "down_proj"]}.get(name)
    tuned = peft.get_peft_model(
        model,
        peft.LoraConfig(
            r=2,
            lora_alpha=6,
            target_modules=targets,
            task_type=task,
            init_lora_weights=False,
            fan_in_fan_out=name == "gpt2",
        ),
    )
    first = {
        key.removeprefix("base_model.model."): value
        for key, value in peft.get_peft_model_state_dict(tuned).items()
    }
    results = named("lora_first", first) | {"lora_loss": train(tuned, loss_of, data)}
    results |= named("adapter", peft.get_peft_model_state_dict(tuned))
    return results | named("merged", dict(tuned.merge_and_unload().named_parameters()))


def write(name, config, data):
    kind = (
        transformers.AutoModelForSequenceClassification
        if name == "bert"
        else transformers.AutoModelForCausalLM
    )
    loss_of = loss_of_labels if name == "bert" else loss_of_documents
    model = kind.from_config(config)
    for key, weight in model.named_parameters():
        weight.data.normal_(1 if weight.dim() == 1 and key.endswith("weight") else 0, 0.3)
    if name == "qwen3_moe":
        make_lopsided(model, data)
    model.to(torch.bfloat16 if name == "qwen2" else torch.float32).save_pretrained(FOLDERS / name)

    def load():
        return kind.from_pretrained(FOLDERS / name, dtype=torch.float32).eval()

    model, results = load(), {}
    if name == "bert":
        states = model.bert(data["input"], data["mask"], token_type_ids=data["token_type"]).last_hidden_state
        mask = data["mask"][..., None]
        results["embeddings"] = functional.normalize((states * mask).sum(1) / mask.sum(1))
    else:
        for key, penalty in (("greedy", 1.0), ("penalised", 1.5)):
            texts = [
                model.generate(
                    torch.tensor([each]),
                    attention_mask=torch.ones(1, len(each), dtype=torch.long),
                    max_new_tokens=10,
                    repetition_penalty=penalty,
                )
                for each in PROMPTS
            ]
            results[key] = torch.stack([text[0, -10:] for text in texts])
    results["loss"] = train(model, loss_of, data)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        results |= named("model", load_file(pathlib.Path(folder, "model.safetensors")))
    if name in ("qwen2", "gpt2", "bert"):
        results |= tune_adapters(load(), name, loss_of, data)
    save(f"{name}.safetensors", results)


def main():
    shutil.rmtree(FOLDERS, ignore_errors=True)
    FOLDERS.mkdir()
    torch.manual_seed(0)
    packed, labelled = packed_batch(), labelled_batch()
    save("packed.safetensors", packed)
    save("labelled.safetensors", labelled)
    for name, config in CONFIGS.items():
        write(name, config, labelled if name == "bert" else packed)


if __name__ == "__main__":
    main()
