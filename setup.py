import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'"(.+)"', (HERE / "sb3_marl" / "version.py").read_text())[0]
SUPERSUIT = "supersuit>=3.11,<4"
# SuperSuit needs tinyscaler, which takes a C compiler to install anywhere else.
SUPERSUIT_HAS_WHEELS = (
    "python_version < '3.13' and (platform_machine == 'x86_64' or platform_machine == 'AMD64' "
    "or sys_platform == 'darwin')"
)

# `make test-lowest` tries every lower bound in this file.
setup(
    name="sb3_marl",
    version=VERSION,
    description="Multi-agent reinforcement learning with Stable-Baselines3's API, for PettingZoo environments",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["sb3_marl", "sb3_marl.*"]),
    package_data={
        "sb3_marl": ["py.typed"],
        "sb3_marl.experiments.report": ["*.html"],
        "sb3_marl.zoo": ["*.yml", "tuned/*.yml", "pretrained/*/*"],
    },
    entry_points={"console_scripts": ["sb3-marl = sb3_marl.cli:main"]},
    install_requires=[
        "stable-baselines3>=2.9,<3",
        "torch>=2.8,<3",
        "gymnasium>=1.2.2,<2",
        "pettingzoo>=1.28,<2",
        "mpe2>=1.2,<2",
        f"{SUPERSUIT}; {SUPERSUIT_HAS_WHEELS}",
        "numpy>=2,<3",
        "numba>=0.61.2,<1",
        "charset-normalizer>=3.3",
        "cloudpickle>=3",
        "filelock>=3.13",
        "jinja2>=3.1.2,<4",
        "matplotlib>=3.8.4,<4",
        "pillow>=10.1",
        "psutil>=5.9",
        "pyyaml>=6",
        "rich>=13",
        "tensorboard>=2.18",
        "tqdm>=4.66",
    ],
    extras_require={
        "supersuit": [SUPERSUIT],
        "digits": ["scikit-learn>=1.4.2"],
        "vmas": ["vmas>=1.5,<2"],
        "openspiel": ["open_spiel>=1.6.15"],
        "jaxmarl": ["jaxmarl>=0.2,<0.3", "jax>=0.10.2,<1"],
        "onnx": ["onnx>=1.17", "onnxruntime>=1.22", "onnxscript>=0.7.2"],
        "tables": ["pandas>=2.2.2", "pyarrow>=16"],
        "minari": ["minari[hdf5]>=0.5.3"],
        "video": ["imageio-ffmpeg>=0.5"],
        "tune": ["optuna>=4.3"],
        "dask": ["distributed>=2024.8"],
        "wandb": ["wandb>=0.28,<1"],
        # MLflow's client alone, with what its default store, an SQLite file, needs.
        "mlflow": ["mlflow-skinny>=3.7,<4", "alembic>=1.13,<2", "sqlalchemy>=2.0.30,<3"],
        "hub": ["huggingface_hub>=1.20,<3"],
        "dev": [
            "build",
            "grimp",
            "gymnasium-robotics",
            "hypothesis",
            "import-linter",
            "lbforaging",
            "mkdocs>=1.6,<2",
            "mkdocstrings[python]",
            "moviepy",
            "mypy",
            "pettingzoo[butterfly,classic,sisl]",
            "pytest",
            "pytest-xdist",
            "rl_zoo3",
            "ruff",
            "rware",
            "setuptools>=70.1",
            "types-psutil",
            "types-PyYAML",
        ],
    },
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
