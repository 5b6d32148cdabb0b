# The GPT-2 124M training step, on one batch that stays on the device.
model:
  gpt2: {}
data:
  train: {synthetic: {shape: [256]}}
  batch: 4
optimizer:
  adamw: {lr: 1e-4}
steps: 3
