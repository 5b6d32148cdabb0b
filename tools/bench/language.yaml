# A language model's training step. language.py gives the weights and the batch.
optimizer:
  adamw: {lr: 1e-5}
