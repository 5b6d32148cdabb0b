channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=13.0
  - cuda-cuobjdump
  - cuda-nvdisasm
