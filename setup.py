import runpy
import shutil
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).parent
C_SOURCES = "classifiers/data/images/csrc"
C_DIGEST = runpy.run_path(str(HERE / "classifiers/data/images/extension.py"))["digest"]()
EXTRAS = {
    "export": ["onnx", "onnxruntime>=1.20", "onnxscript"],
    "hf": ["transformers>=5.27"],
    "mlflow": ["mlflow-skinny>=3", "sqlalchemy", "alembic"],  # the last two for a local store
    "wandb": ["wandb>=0.22"],
    "parquet": ["pyarrow"],
    "xlsx": ["openpyxl>=3.1", "defusedxml"],
    # Other stores take a package of their own, such as gcsfs.
    "remote": ["fsspec", "s3fs", "botocore>=1.36", "aiohttp"],
    "heic": ["pillow-heif"],
    "dicom": ["pydicom>=3.0.1"],
    "avif": ["pillow-avif-plugin"],  # for builds of Pillow without AVIF, such as conda-forge's
    "dali": ["nvidia-dali-cuda120"],
    "ipex": ["intel-extension-for-pytorch==2.8.0"],
    "test": [
        "pytest",
        "pytest-xdist",
        "hypothesis",
        "psutil",
        "scikit-learn",
        "webdataset",
        "datasets",
        "pandas",
        "nbclient",
        "ipykernel",
        "httpx",
    ],
    "browser": ["playwright"],  # for the tests of the pages
    "lint": ["ruff==0.14.*", "mypy==2.5.*", "types-PyYAML", "types-tqdm"],
}


class BuildWithRecipes(build_py):
    """Ships `configs/` inside the package, where `get_config` looks for it."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "classifiers", "configs")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(HERE / "configs", target, ignore=shutil.ignore_patterns("__pycache__"))


setup(
    name="detectron2-classifiers",
    version="0.3.0",
    description="Image classification as a detectron2 LazyConfig project",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["classifiers", "classifiers.*"]),
    package_data={"": ["*.html", "templates/*", "*.pyi", "py.typed"]},
    # detectron2 is absent on purpose: it is not on PyPI, so pip could not fetch it.
    install_requires=[
        "torch>=2.8",
        "torchvision",
        "timm",
        "fvcore",
        "omegaconf",
        "pyyaml",
        "numpy",
        "scipy",
        "pillow>=10.1",
        "safetensors",
        "tensorboard",
        "jinja2",
        "regex",
        "tqdm",
        "fasteners>=0.18",
    ],
    extras_require=EXTRAS,
    ext_modules=[
        Extension(
            "classifiers.data.images._resize",
            sorted(f"{C_SOURCES}/{file.name}" for file in (HERE / C_SOURCES).glob("*.c")),
            depends=sorted(f"{C_SOURCES}/{file.name}" for file in (HERE / C_SOURCES).glob("*.h")),
            define_macros=[("SOURCE_DIGEST", f'"{C_DIGEST}"')],
            # Results must round as Python's and Pillow's do; and without traps, `floor` vectorises.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-trapping-math"],
            py_limited_api=True,
            optional=True,  # without a compiler, Python, torch and Pillow do its work
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    cmdclass={"build_py": BuildWithRecipes},
    entry_points={"console_scripts": ["classifiers = classifiers.cli:main"]},
)
