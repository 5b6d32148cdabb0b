# Swin's training transforms on a folder of photographs, for `sluice bench --data-only`, which runs no model.
model:
  resnet: {depth: 18}
data:
  train: {image_folder: {path: photos}}
  batch: 32
  augment: swin
  image: {size: 224, interpolation: bicubic}
optimizer:
  sgd: {}
steps: 40
