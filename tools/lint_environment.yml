channels: [conda-forge, nodefaults]
dependencies:
  - clang-tools=22.1.0  # From version 22, clang-tidy does not search system headers: several times quicker
  - clang-22=22.1.0
  - llvm-openmp=22.1  # For omp.h
  - buildifier=8.5.1
  - python=3.12
  - mypy=1.20.0
  - ruff=0.16.9
  - shellcheck=0.11.0
