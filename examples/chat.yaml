# yaml-language-server: $schema=../docs/job.schema.json
# Teaches SmolLM2 to answer as a lock keeper, with LoRA on two ranks. See docs/language_models.md.
model:
  weights: data/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16, targets: ["*_proj"]}
data:
  train: {chat: {path: chats/train.jsonl, length: 256}}
  eval: {chat: {path: chats/eval.jsonl, length: 256}}
  batch: 2
optimizer:
  adamw: {lr: 1e-3}
  schedule: {cosine: {warmup_steps: 3}}
epochs: 4
launch: {nproc_per_node: 2}
