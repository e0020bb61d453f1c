"""Builds the compiled extensions. Everything else is in pyproject.toml."""

import os
import platform
from glob import glob
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# No contraction into fused multiply-adds, so that every instruction set gives the same bits.
# -fno-trapping-math changes no value; it lets loops with comparisons vectorise.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-trapping-math"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def extension(name: str, sources: list[str], flags: list[str]) -> Extension:
    return Extension(
        f"pycollective.{name}",
        sources,
        depends=sorted(glob("csrc/**/*.h", recursive=True)),
        include_dirs=["csrc", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, "-fvisibility=hidden", *flags],
        libraries=["m", "pthread"],
    )


native = [path for part in ("control", "engine", "transports") for path in glob(f"csrc/{part}/*.c")]
extensions = [
    extension("_core", ["csrc/core.pyx", *sorted(native)], []),
    extension("_values._columns", ["csrc/values/columns.pyx", "csrc/values/append.c"], []),
    extension("mpi._collectives", ["csrc/mpi/collectives.pyx"], []),
]
extensions += [
    extension(f"_kernels.{name}", [f"csrc/kernels/{name}.pyx"], flags)
    for name, flags in INSTRUCTION_SETS.items()
]
extensions += [
    extension(f"_values._{name}", [f"csrc/values/{name}.pyx"], [])
    for name in ("wire", "keys", "rows", "aliases")
]
extensions += [
    extension(f"train._{Path(path).stem}", [path], []) for path in sorted(glob("csrc/train/*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["csrc"],
        compiler_directives={
            "language_level": 3,
            "infer_types": True,
            "cdivision": True,
            "wraparound": False,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
