"""Checks Sluice's tokenizers against Hugging Face's, and times both on one thread.

Sluice's side is time_tokenizer.cc, which fails at the first text on which they differ.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from harness import ROOT, Ratio, Report, Runs, measure, print_table, program
from turns import Contender, Results, describe, take_turns

DEFAULTS = {"rounds": 3}
FETCHED = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
}
TRAINED = {"Llama 2's kind": "llama2", "Qwen's kind": "qwen"}
TRAINED_SIZE = 8000
MEGABYTE = 1 << 20


def corpora() -> dict[str, list[str]]:
    from sample_tokenizers import mixed_texts

    files = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("scheduler/**/*.cc")])
    # Beyond these, Unicode has only private and unassigned planes.
    characters = [chr(code) for code in (*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200))]
    return {
        "prose and code": [file.read_text() for file in files],
        "mixed scripts": mixed_texts(seed=1, count=3000, most_phrases=80),
        "every character": [f"a{one}a {one}\u0334" for one in characters],
        "one letter": ["a" * MEGABYTE],
        "spaces": [" " * MEGABYTE],
    }


def contenders(path: Path, texts: list[str], cases: Path) -> dict[str, Contender]:
    import tokenizers

    def theirs() -> Report:
        start = time.process_time()
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        loaded = time.process_time()
        encodings = tokenizer.encode_batch_fast(texts)  # Their fastest, which keeps no offsets.
        encoded = time.process_time()
        ids = [encoding.ids for encoding in encodings]
        listed = time.process_time()
        decoded = tokenizer.decode_batch(ids, skip_special_tokens=False)
        seconds = {"load": loaded - start, "step": encoded - loaded, "decode": time.process_time() - listed}
        cases.write_text(json.dumps({"texts": texts, "ids": ids, "decoded": decoded}))
        return {f"{name}_ms": 1e3 * value for name, value in seconds.items()} | {
            "tokenizers": tokenizers.__version__
        }

    def ours() -> Report:
        if not cases.exists():
            theirs()
        return measure(program("time_tokenizer", path, cases))

    return {"tokenizers": theirs, "Sluice": ours}


def speedup(ours: Runs, theirs: Runs, key: str) -> str:
    return str(Ratio([other / own for own, other in zip(ours.values(key), theirs.values(key), strict=True)]))


def run(args: argparse.Namespace) -> None:
    from huggingface_hub import hf_hub_download
    from sample_tokenizers import train

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts = corpora()
    results: Results[str] = {}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(hf_hub_download(model, "tokenizer.json")) for name, model in FETCHED.items()}
        for name, kind in TRAINED.items():
            paths[name] = Path(folder, f"{kind}.json")
            train(kind, texts["prose and code"] + texts["mixed scripts"], TRAINED_SIZE).save(str(paths[name]))
        for name, path in paths.items():
            for corpus, lines in texts.items():
                case = f"{name}, {corpus}"
                results |= take_turns("tokenizers", {case: contenders(path, lines, Path(folder, case))}, args)
                theirs, ours = results[case].values()
                rate = sum(len(line.encode()) for line in lines) / ours.median() / 1e3
                ratios = [speedup(ours, theirs, key) for key in ("step_ms", "decode_ms", "load_ms")]
                rows.append([name, corpus, f"{rate:.1f}", *ratios])
    print("CPU time on one thread, beside Hugging Face's tokenizers. All ids and decoded texts were equal.")
    print(describe(results))
    print_table(["Tokenizer", "Text", "Sluice, MB/s", "Encoding vs theirs", "Decoding", "Loading"], rows)
