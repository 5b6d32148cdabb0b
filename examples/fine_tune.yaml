# yaml-language-server: $schema=../docs/job.schema.json
# Fine-tunes timm's pretrained ResNet-18 on a folder of photographs, on two ranks. See docs/fine_tuning.md.
#
#   ./sluice run examples/fine_tune.yaml
model:
  weights: data/resnet18.a1_in1k
  freeze: [conv1.*, bn1.*, layer1.*, layer2.*]
data:
  train: {image_folder: {path: data/stamps/train}}
  eval: {image_folder: {path: data/stamps/val}}
  batch: 16
  augment: crop_flip
  image: {resize: 235, interpolation: bicubic}
optimizer:
  adamw: {lr: 4e-3}
  schedule: {cosine: {warmup_steps: 8}}
epochs: 6
launch: {nproc_per_node: 2}
