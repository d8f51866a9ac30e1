"""Builds cpp_ops; everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

setup(
    ext_modules=[
        Pybind11Extension(
            "fewsight.imaging._ops",
            sorted(glob("cpp_ops/*.cpp")),
            depends=sorted(glob("cpp_ops/*.hpp")),
            cxx_std=17,
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-trapping-math"],
        ),
        Pybind11Extension("fewsight.transport._zmq_batch", ["cpp_ops/transport/zmq_batch.cpp"], cxx_std=17),
    ]
)
