# Never make this folder anew: every release must resume it. An epoch has 6 steps, the last of them short.
# out/ is from `sluice run job.yaml --set steps=4`, and undisturbed/ from a run of all steps.
model:
  gpt2: {layers: 1, heads: 2, width: 4, context: 4, vocab: 128, dropout: 0.2}
data:
  train: {tokens: {path: text.txt, format: bytes}}
  batch: 4
  shuffle: true
  drop_last: false
optimizer:
  adamw: {lr: 0.05}
steps: 14
seed: 5
checkpoint: {keep: 1}
