# A small MLP's training step, on one batch that stays on the device.
model:
  mlp: {widths: [784, 128, 10]}
data:
  train: {synthetic: {}}
  batch: 32
optimizer:
  sgd: {lr: 1e-3, momentum: 0.9}
steps: 5000
