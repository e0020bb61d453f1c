"""Builds the compiled extensions. Everything else is in pyproject.toml."""

import os
import platform
import runpy
from glob import glob
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# No contraction into fused multiply-adds, so that every instruction set gives the same bits.
# -fno-trapping-math changes no value; it lets loops with comparisons vectorise.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-trapping-math"]
LINK_FLAGS = []
if sanitizers := os.environ.get("PYCOLLECTIVE_SANITIZERS"):  # set by tests/sanitize.sh
    LINK_FLAGS = [f"-fsanitize={sanitizers}"]
    FLAGS += ["-O1", "-g1", "-w", *LINK_FLAGS, "-fno-sanitize-recover=all"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
GENERATED = Path("build/generated")


def write_codes() -> None:
    """Writes the enums of pycollective/_core/codes.py for C and for Cython."""
    enums = runpy.run_path("pycollective/_core/codes.py")["ENUMS"]
    header, declarations = ["#pragma once"], ['cdef extern from "codes.h":']
    for enum, codes in enums.items():
        members = ", ".join(f"PC_{name} = {code}" for name, code in codes.items())
        header.append(f"enum pc_{enum} {{ {members} }};")
        declarations.append(f"    enum: {', '.join(f'PC_{name}' for name in codes)}")
    GENERATED.mkdir(parents=True, exist_ok=True)
    for name, lines in (("codes.h", header), ("codes.pxd", declarations)):
        path, text = GENERATED / name, "\n".join([*lines, ""])
        if not path.exists() or path.read_text() != text:  # so that nothing is rebuilt needlessly
            path.write_text(text)


def extension(name: str, sources: list[str], *flags: str) -> Extension:
    return Extension(
        f"pycollective.{name}",
        sources,
        depends=[*sorted(glob("csrc/**/*.h", recursive=True)), str(GENERATED / "codes.h")],
        include_dirs=["csrc", str(GENERATED), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, "-fvisibility=hidden", *flags],
        extra_link_args=LINK_FLAGS,
        libraries=["m", "pthread"],
    )


C_LAYERS = ("base", "control", "transports", "shm", "engine")
c_sources = sorted(path for layer in C_LAYERS for path in glob(f"csrc/{layer}/*.c"))
extensions = [
    extension("_core.compiled", ["csrc/core/core.pyx", *c_sources]),
    extension("_values._columns", ["csrc/values/columns.pyx", "csrc/values/append.c"]),
    extension("_values._aliases", ["csrc/values/aliases.pyx"]),
    extension("_values._keys", ["csrc/values/keys.pyx"]),
    extension("_values._rows", ["csrc/values/rows.pyx"]),
    extension("_values._wire", ["csrc/values/wire.pyx"]),
    extension("mpi._collectives", ["csrc/mpi/collectives.pyx"]),
    extension("train._boosting._trees", ["csrc/train/trees.pyx"]),
    extension("train._kmeans._lloyd", ["csrc/train/lloyd.pyx"]),
    extension("train._linear._descent", ["csrc/train/descent.pyx"]),
    extension("train._linear._losses", ["csrc/train/losses.pyx"]),
    extension("train._linear._moments", ["csrc/train/moments.pyx"]),
    extension("train._reading._parsers", ["csrc/train/parsers.pyx"]),
    *(
        extension(f"_core.kernels.{name}", [f"csrc/kernels/{name}.pyx"], *flags)
        for name, flags in INSTRUCTION_SETS.items()
    ),
]

write_codes()
setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["csrc", str(GENERATED)],
        compiler_directives={
            "language_level": 3,
            "infer_types": True,
            "cdivision": True,
            "wraparound": False,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
