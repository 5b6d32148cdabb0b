channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - pip:
      - nvidia-cudnn-frontend==1.35.1  # Only its wheel has the headers
