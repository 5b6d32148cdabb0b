# yaml-language-server: $schema=../docs/job.schema.json
# The ResNet-50 training step, on one batch that stays on the device.
#
#   ./sluice bench examples/resnet50.yaml --set data.batch=8
model:
  resnet: {depth: 50, classes: 1000}
data:
  train: {synthetic: {shape: [3, 224, 224]}}
  batch: 16
optimizer:
  sgd: {lr: 1e-3, momentum: 0.9}
steps: 10
