"""Runs examples/chat.yaml, and compares what it leaves with transformers and PEFT.

tools/pytorch --onnx test/job/language/check_pretrained.py
"""

import json
import os
import pathlib
import subprocess
import tempfile

import peft
import torch
import transformers
from torch.nn import functional

ROOT = pathlib.Path(__file__).resolve().parents[3]
SLUICE = os.environ.get("SLUICE_BINARY", ROOT / "sluice")
JOB = ROOT / "examples/chat.yaml"
BASE = ROOT / "examples/data/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write a short poem about rivers.", "Übersetze: 你好 🙂"]


def sluice(*words):
    return subprocess.run([SLUICE, *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def last_evaluation(out):
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])


def tokens(tokenizer, messages, prompt):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)


@torch.no_grad()
def evaluate(model, tokenizer):
    total, count = 0.0, 0
    for line in (ROOT / "examples/chats/eval.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids, start = (
            torch.tensor(tokens(tokenizer, messages, False)),
            len(tokens(tokenizer, messages[:-1], True)),
        )
        total += functional.cross_entropy(
            model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum"
        ).item()
        count += len(ids) - start
    return total / count, count


def compare_loss(name, model, tokenizer, ours):
    loss, count = evaluate(model.eval(), tokenizer)
    print(f"{name}: {loss:.6f} over {count} targets; ours is {ours['eval_loss']:.6f} over {ours['count']}")
    assert count == ours["count"] and abs(loss - ours["eval_loss"]) < 1e-4


def compare_text(folder, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = sluice(
        "generate", folder, "--chat", "--max-tokens=48", *(f"--prompt={each}" for each in QUESTIONS)
    )
    for question, answer in zip(QUESTIONS, map(json.loads, answers.splitlines()), strict=True):
        prompt = torch.tensor([tokens(tokenizer, [{"role": "user", "content": question}], True)])
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=48)[
            0, prompt.shape[1] :
        ]
        print(f"{folder.name}: {answer!r}")
        assert answer == tokenizer.decode(ids, skip_special_tokens=True)
    return model


def main():
    with tempfile.TemporaryDirectory() as folder:
        out, again = pathlib.Path(folder, "tuned"), pathlib.Path(folder, "again")
        print(sluice("run", JOB, "--out", out).splitlines()[-1])
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        tuned = peft.PeftModel.from_pretrained(compare_text(BASE, tokenizer), out / "adapter")
        compare_loss("PEFT", tuned, tokenizer, last_evaluation(out))
        sluice("run", JOB, "--out", again, f"--set=model={{weights: {out}}}", "--set=steps=0")
        compare_loss("merged", compare_text(out, tokenizer), tokenizer, last_evaluation(again))


if __name__ == "__main__":
    main()
