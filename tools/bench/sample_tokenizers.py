"""Seeded awkward text, and a recipe for each kind of tokenizer. The tests' files come from here too."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as cutters

SAMPLES = (
    "the The THE quick brown fox jumps over lazy dogs , . ! ? do not unbelievable tokenization "
    "it's IT'S we'll They'RE I'd can't I'm you've it'\u017f '' 3.14159 1234567 2024-02-29 $5,000 "
    "x+=1; foo_bar(baz) camelCaseName #include<vector> ##ing a/b//c {{}} => https://example.org/?q=1 "
    "Привет мир Ελληνικά ΟΔΟΣ İstanbul Straße Ǆ ǅ ﬁn naïve Việt مرحبا שָׁלוֹם नमस्ते ภาษาไทย "
    "你好世界 東京タワー ひらがな 한국어 ٣٤٥ ½ Ⅷ ² \uff11\uff12 “quoted” — … ¿qué? 、。 "
    "😀 👍🏽 👨\u200d👩\u200d👧 🇯🇵 ❤️ 1️⃣ 🫠 \U0001d518 𠀀 "
    # What normalization changes: loose accents, their order, Hangul's letters, and single replacements.
    "e\u0301 a\u0323\u0307 q\u0307\u0323 \u1112\u1161\u11ab \uac00\u11a7 \u212b \u0958 \uf900 \u0344 "
    # Characters that are newer than Hugging Face's tables, and then invisible ones.
    "a\u061da a\u0d3b\u0334 a\u0890 \0 \x7f \xad \u200b \u200d \ufeff \ufffd \ue000 \u0378 \U0010ffff "
    "▁ ▁▁x Ġ <0x41> <s> </s> <unk> <s <|end|> <|end|>! [CLS] [SEP] [MASK] <|endoftext|> <|im_start|> "
    "<left> <right> <both> solo _solo Café CAFÉ"
)
PHRASES: list[str] = [
    *SAMPLES.split(" "),
    "def f(x):\n    return x**2\r\n\r\n",
    "if (a != b) {\n\t\treturn -1;\n}\n",
]
SPACES: list[str] = [
    "\r\n",
    "  ",
    " \n ",
    "\n\n",
    "     ",
    *"\n\t\v\f\x1c\x85\xa0\u1680\u180e\u2003\u2028\u202f\u3000",
]
BLOCKS = [
    (0x20, 0x7E),
    (0xA0, 0x52F),
    (0x590, 0x11FF),
    (0x1E00, 0x33FF),
    (0x4E00, 0xD7A3),
    (0x1F300, 0x1FAFF),
]

ADDED = [
    AddedToken("<|end|>", special=True),
    AddedToken("<|end|>!", normalized=False),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True),
    AddedToken("solo", single_word=True),
    AddedToken("Cafe\u0301"),
    AddedToken("\n\n", normalized=False),
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, BLANKS = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = {
    "llama3": CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + BLANKS,
    "qwen": CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + BLANKS,
    "nemo": f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + BLANKS,
}


def mixed_texts(seed: int, count: int, most_phrases: int) -> list[str]:
    rng = random.Random(seed)

    def phrase() -> str:
        if rng.random() < 0.85:
            return rng.choice(PHRASES)
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(*block)) for _ in range(rng.randint(1, 5)))

    def gap() -> str:
        return rng.choice(SPACES if rng.random() < 0.25 else [" ", " ", ""])

    return [
        gap() + "".join(phrase() + gap() for _ in range(rng.randint(0, most_phrases))) for _ in range(count)
    ]


def byte_level(kind: str, texts: list[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama3", "nemo")))
    steps = [cutters.ByteLevel(add_prefix_space=kind == "prefix_space", use_regex=kind not in WORDS)]
    if kind in WORDS:
        steps.insert(0, cutters.Split(Regex(WORDS[kind]), "isolated"))
    elif kind != "gpt2":
        steps.insert(0, cutters.Digits(individual_digits=kind == "smollm"))
    tokenizer.pre_tokenizer = cutters.Sequence(steps) if len(steps) > 1 else steps[0]
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    # SmolLM2 too lacks some bytes, which are then dropped.
    alphabet = [] if kind == "smollm" else cutters.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False
        ),
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel()
    if kind == "llama3":
        template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    file = json.loads(tokenizer.to_str())
    del file["model"]["merges"][-size // 20 :]  # So that ignore_merges matters.
    return Tokenizer.from_str(json.dumps(file))


def sentence_piece(kind: str, texts: list[str], size: int) -> Tokenizer:
    fallback = kind != "unknowns"
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=fallback, byte_fallback=fallback))
    tokenizer.pre_tokenizer = cutters.Metaspace()
    # The trainer has no other way to put bytes in the vocabulary.
    spelled = [f"<0x{byte:02X}>" for byte in range({"unknowns": 0, "metaspace": 0xF0}.get(kind, 256))]
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=size,
            limit_alphabet=size // 6,
            special_tokens=["<unk>", "<s>", "</s>", *spelled],
            show_progress=False,
        ),
    )
    file = json.loads(tokenizer.to_str())
    del file["added_tokens"][3:]
    vocab = file["model"]["vocab"]
    for left, right in [("▁", "▁"), ("▁▁", "▁▁"), ("e", "▁")]:  # Merges across words.
        vocab[left + right] = len(vocab)
        file["model"]["merges"].append([left, right])
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    if kind == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    elif kind == "mistral":
        tokenizer.pre_tokenizer = cutters.Metaspace(prepend_scheme="first", split=False)
    elif kind == "metaspace":
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    else:
        tokenizer.pre_tokenizer = cutters.Metaspace(prepend_scheme="never")
        tokenizer.decoder = None
    return tokenizer


def word_piece(kind: str, texts: list[str], size: int) -> Tokenizer:
    cased = kind == "bert_cased"
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=9 if cased else 100))
    tokenizer.normalizer = normalizers.BertNormalizer(
        clean_text=not cased, handle_chinese_chars=not cased, lowercase=not cased
    )
    tokenizer.pre_tokenizer = cutters.BertPreTokenizer()
    tokenizer.train_from_iterator(
        texts,
        trainers.WordPieceTrainer(
            vocab_size=size,
            limit_alphabet=size // 4,
            special_tokens=["[UNK]", "[CLS]", "[SEP]"],
            show_progress=False,
        ),
    )
    tokenizer.decoder = decoders.WordPiece(cleanup=not cased)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer


KINDS = {
    **dict.fromkeys(["gpt2", "smollm", "prefix_space", *WORDS], byte_level),
    **dict.fromkeys(["llama2", "mistral", "metaspace", "unknowns"], sentence_piece),
    **dict.fromkeys(["bert", "bert_cased"], word_piece),
}


def train(kind: str, texts: list[str], size: int) -> Tokenizer:
    tokenizer = KINDS[kind](kind, texts, size)
    tokenizer.add_tokens(ADDED)
    return tokenizer
