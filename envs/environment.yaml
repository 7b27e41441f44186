# For sites that provide Python through conda. From the project root:
#   conda env create -f envs/environment.yaml && conda activate fedduet
name: fedduet
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable ..[development]
