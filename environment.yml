# tools/create_env.py asks for CUDA builds on a machine with NVIDIA's driver.
name: classifiers
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2
  - pytorch>=2.8
  - torchvision
  - fvcore
  - omegaconf
  - timm
  - libjpeg-turbo>=3
  - libdeflate
  - pillow
  - numpy
  - scipy
  - scikit-learn
  - tensorboard
  - jinja2
  - regex
  - tqdm
  - fasteners
  - psutil
  - safetensors
  - setuptools<81  # detectron2.model_zoo imports pkg_resources
  - pip
