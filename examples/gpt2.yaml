# yaml-language-server: $schema=../docs/job.schema.json
# Fine-tunes the published GPT-2 124M on a text.
#
#   tools/pytorch --onnx examples/prepare_gpt2.py TEXT_FILE...
#   ./sluice run examples/gpt2.yaml
model:
  gpt2: {dropout: 0.1}
  weights: data/gpt2/model.safetensors
data:
  train: {tokens: {path: data/gpt2/train.bin, length: 128}}
  eval: {tokens: {path: data/gpt2/eval.bin, length: 128}}
  batch: 4
optimizer:
  adamw: {lr: 1e-4}
  schedule: {cosine: {warmup_steps: 5}}
  clip_norm: 1
steps: 40
eval_every: 10
