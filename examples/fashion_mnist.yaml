# yaml-language-server: $schema=../docs/job.schema.json
# A small residual network on Fashion-MNIST, data-parallel on two ranks.
#
#   ./sluice run examples/fashion_mnist.yaml
#
# It saves as it goes. After any interruption, add --resume.
model:
  resnet: {depth: 18, blocks: [1, 1, 1], width: 16, channels: 1, stem: small, classes: 10}
data:
  train:
    idx:
      images: data/fashion-mnist/train-images-idx3-ubyte.gz
      labels: data/fashion-mnist/train-labels-idx1-ubyte.gz
  eval:
    idx:
      images: data/fashion-mnist/t10k-images-idx3-ubyte.gz
      labels: data/fashion-mnist/t10k-labels-idx1-ubyte.gz
  batch: 128
optimizer:
  sgd: {lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
  schedule: {cosine: {warmup_steps: 100}}
epochs: 4
launch: {nproc_per_node: 2}
