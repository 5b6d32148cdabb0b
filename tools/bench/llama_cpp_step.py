"""Times greedy generation in llama.cpp, with a Llama folder's weights in bf16, as `sluice bench` does."""

import argparse
import json
import resource
import time
from pathlib import Path

import llama_cpp
import numpy as np
from harness import PEERS_CACHE, output_of, script


def convert(folder: Path, path: Path) -> None:
    """For timing alone: it has no tokenizer, and leaves the rows of each head in transformers' order."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    draft = path.with_suffix(".tmp")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        own = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 1:
            writer.add_tensor(own, weight.float().numpy())
        else:
            writer.add_tensor(
                own, weight.bfloat16().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.rename(path)


def time_generation(path: Path, args: argparse.Namespace) -> dict[str, float]:
    model = llama_cpp.Llama(
        str(path),
        n_ctx=args.prompt_tokens + args.max_tokens,
        n_threads=args.threads,
        n_threads_batch=args.threads,
        verbose=False,
    )
    # The first round warms up.
    for count in (2, args.max_tokens):
        model.reset()
        tokens, times = [index % 2 for index in range(args.prompt_tokens)], [time.perf_counter()]
        for _ in range(count):
            model.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            tokens = [int(logits.argmax())]
            times.append(time.perf_counter())
    each = (times[-1] - times[1]) / (args.max_tokens - 1)
    return {
        "step_ms": 1e3 * each,
        "prompt_tokens_per_s": args.prompt_tokens / (times[1] - times[0]),
        "tokens_per_s": 1 / each,
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--convert", action="store_true")
    for name in ("--threads", "--prompt-tokens", "--max-tokens"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    path = PEERS_CACHE / f"{args.model.name}.gguf"
    if args.convert:
        convert(args.model, path)
        return
    # In another process, whose memory does not count.
    if not path.exists():
        output_of(script(Path(__file__).name, args.model, "--convert"))
    print(json.dumps(time_generation(path, args) | {"llama_cpp": llama_cpp.__version__}))


if __name__ == "__main__":
    main()
