"""Trains a small tokenizer of each kind, and writes what Hugging Face's tokenizers makes of some texts.

Run it with tools/pytorch.
"""

import json
import random
import sys
from pathlib import Path

from tokenizers import Tokenizer

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[2] / "tools/bench"))

from sample_tokenizers import KINDS, PHRASES, mixed_texts, train  # noqa: E402

TEXTS = [
    "",
    " ",
    "a" * 101,
    " ".join(PHRASES),
    " <left> \n\n<right> \n\n <both>  solo",
    *mixed_texts(2, 30, 12),
]


def write(name: str, value: object) -> None:
    (HERE / "expected" / name).write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def main() -> None:
    (HERE / "expected").mkdir(exist_ok=True)
    rng = random.Random(3)
    write("texts.json", TEXTS)
    for kind in KINDS:
        file = json.loads(train(kind, mixed_texts(1, 150, 20), 560).to_str())
        if kind in ("gpt2", "bert"):  # As older releases wrote them.
            del file["model"]["type"]
        if kind in ("gpt2", "llama2"):
            file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
        tokenizer = Tokenizer.from_str(json.dumps(file))
        size = tokenizer.get_vocab_size()
        ids = [tokenizer.encode(text).ids for text in TEXTS]
        # Ids at random give broken characters too, and some have no token.
        lists = ids[3:9] + [rng.choices(range(size + 5), k=10) for _ in range(15)]
        decodings = [[one, *(tokenizer.decode(one, skip) for skip in (False, True))] for one in lists]
        bare = tokenizer.encode(TEXTS[4], add_special_tokens=False).ids
        write(f"{kind}.tokenizer.json", file)
        write(f"{kind}.json", {"size": size, "ids": ids, "bare": bare, "decodings": decodings})


if __name__ == "__main__":
    main()
