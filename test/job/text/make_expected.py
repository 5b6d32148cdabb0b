"""Writes expected/: a small tokenizer, and what transformers makes of some chats with it.

tools/pytorch --onnx test/job/text/make_expected.py
"""

import json
import os
import pathlib
from typing import Any

import tokenizers
import transformers

FOLDER = pathlib.Path(__file__).parent / "expected"

TURNS = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{{ m.role + m.get('name', '') }}
{{ CONTENT }}{{ m.tool_calls | tojson if m.tool_calls }}</s>
{% endfor %}
{{ 'assistant\\n' if add_generation_prompt }}"""
TEMPLATES = {
    "turns": TURNS.replace("CONTENT", "m.content or ''"),
    "forgets_plans": TURNS.replace("CONTENT", "m.content if loop.last else (m.content or '').split('|')[-1]"),
    "joins_words": "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls | length if m.tool_calls }}</s>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
}


def said(role: str, content: str | None, **more: object) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


CHATS: list[dict[str, Any]] = [
    {"messages": [said("user", "the cat"), said("assistant", "the dog sat")]},
    {
        "messages": [
            said("system", "Be brief"),
            said("user", "Héllo 世界", name="Ann"),
            said("assistant", "a plan|the mat"),
            said("user", "and the dog"),
            said("assistant", "\n  sat"),
            said("assistant", "more|🙂"),
            said("user", "thanks"),
        ]
    },
    {
        "tools": [{"name": "f", "about": 1.5}],
        "messages": [
            said("user", "call"),
            said("assistant", None, tool_calls=[{"z": 1, "a": [True]}]),
            said("tool", "7"),
            said("assistant", "it is 7"),
        ],
    },
]


def small_tokenizer() -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<unk>", "<s>", "</s>", "<pad>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator(
        ["the cat and the dog sat on the mat\n  it is", "user", "assistant"], trainer
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def answers(tokenizer: transformers.PreTrainedTokenizerFast, template: str) -> list[dict[str, Any]]:
    """For each assistant message: the ids up to its end, and how many of them its prompt has too."""
    found = []
    for chat in CHATS:
        options = {"tools": chat.get("tools"), "chat_template": template, "return_dict": False}
        for i, message in enumerate(chat["messages"]):
            if message["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(
                    chat["messages"][:i], add_generation_prompt=True, **options
                )
                ids = tokenizer.apply_chat_template(chat["messages"][: i + 1], **options)
                found.append({"ids": ids, "prompt": len(os.path.commonprefix([prompt, ids]))})
    return found


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    small = small_tokenizer()
    small.save(str(FOLDER / "tokenizer.json"), pretty=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=small, bos_token="<s>")
    (FOLDER / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    cases = {
        name: {"template": text, "answers": answers(tokenizer, text)} for name, text in TEMPLATES.items()
    }
    (FOLDER / "answers.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
