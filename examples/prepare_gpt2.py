"""Fetches GPT-2's weights from Hugging Face, and turns texts into the token files that gpt2.yaml reads."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="in UTF-8; the last tenth is kept for evaluation")
    texts = [path.read_text(encoding="utf-8") for path in parser.parse_args().texts]

    folder = Path(__file__).with_name("data") / "gpt2"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(MODEL, "model.safetensors"), folder / "model.safetensors")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    ids = np.array(tokenizer.encode("<|endoftext|>".join(texts)).ids, dtype="<u2")
    for name, part in zip(("train.bin", "eval.bin"), np.split(ids, [len(ids) * 9 // 10]), strict=True):
        part.tofile(folder / name)
        print(f"{folder / name}: {len(part)} tokens")


if __name__ == "__main__":
    main()
