"""Builds the compiled extensions. Everything else is in pyproject.toml."""

import os
import runpy
import sysconfig
from glob import glob
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# No contraction into fused multiply-adds, so that every instruction set gives the same bits.
# -fno-trapping-math changes no value; it lets loops with comparisons vectorise.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-trapping-math"]
# What the build is for, which need not be the machine that builds. macOS's tools set ARCHFLAGS.
TARGET = os.environ.get("ARCHFLAGS") or sysconfig.get_platform()
if "aarch64" in TARGET:
    FLAGS.append("-fsigned-char")  # as on the other platforms
LINK_FLAGS = []
if sanitizers := os.environ.get("PYCOLLECTIVE_SANITIZERS"):  # set by tests/sanitize.sh
    LINK_FLAGS = [f"-fsanitize={sanitizers}"]
    FLAGS += ["-O1", "-g1", "-w", *LINK_FLAGS, "-fno-sanitize-recover=all"]
X86_SETS = {"avx2": ["-mavx2"], "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
GENERATED = Path("build/generated")
# Holds Cython's memoryviews and function types. Else each module would compile a copy.
RUNTIME = "pycollective._core._cython"


def instruction_sets() -> dict[str, list[str]]:
    """Returns the compiler's flags for each module of kernels."""
    sets: dict[str, list[str]] = {"baseline": []}
    if "universal2" in TARGET or ("x86_64" in TARGET and "arm64" in TARGET):
        # One command compiles both halves. The arm64 half of these modules is never imported.
        for name, flags in X86_SETS.items():
            sets[name] = [word for flag in flags for word in ("-Xarch_x86_64", flag)]
    elif "x86_64" in TARGET:
        sets |= X86_SETS
    return sets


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
        libraries=["dl", "m", "pthread"],
    )


C_LAYERS = ("base", "control", "transports", "shm", "engine", "messages")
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
        for name, flags in instruction_sets().items()
    ),
    extension(RUNTIME.removeprefix("pycollective."), []),
]

if __name__ == "__main__":  # where Cython's workers are spawned, they import this file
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
            shared_utility_qualified_name=RUNTIME,
            nthreads=os.cpu_count(),
        ),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
