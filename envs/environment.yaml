# For `snakemake --sdm conda`, and for sites that provide Python through conda.
# Snakemake copies this file elsewhere, so it repeats requirements.txt and cannot point to it.
name: fedduet
channels: [conda-forge] # not `nodefaults`: conda 26 asks a mirror for that as a channel, and fails
dependencies:
  - python=3.11
  - pip
  - pip:
      - cloudpickle==3.1.3
      - huggingface_hub==2.8.0
      - Jinja2==3.1.6
      - matplotlib==3.11.2
      - numpy==2.4.6
      - open_clip_torch==4.3.0
      - pandas==3.1.2
      - pillow==13.0.0
      - platformdirs==4.16.0
      - psutil==7.2.2
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - requests==2.34.2
      - safetensors==0.8.0
      - scikit-image==0.26.0
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - snakemake==9.27.2
      - snakemake-executor-plugin-slurm==2.8.0
      - torch==2.14.1
      - torchvision==0.29.1
      - tqdm==4.70.2
