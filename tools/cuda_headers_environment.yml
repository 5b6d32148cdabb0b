channels: [conda-forge, nodefaults]
dependencies:
  - cutlass=4.3.5
  - python=3.12
  - pip
  - pip:
      - nvidia-cudnn-frontend==1.35.1  # Only its wheel has the headers
