#!/usr/bin/env bash
# Builds the sdist, and from it a manylinux wheel for each Python, in dist/. Each is then installed in an
# empty environment, where it trains a model under mpirun and under `pycollective run`.
#
# PYTHONS names the interpreters; by default, each of python3.10 to python3.13 that runs. The `python` on PATH
# needs build, auditwheel and patchelf.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

if [ -z "${PYTHONS:-}" ]; then
    for python in python3.1{0,1,2,3}; do "$python" -c '' 2> /dev/null && PYTHONS+=" $python"; done
fi

# Installs the file $2 in a new environment of the Python $1, with $3 after the environment's own PATH, and uses it.
check() (
    echo "==> Installing and running $(basename "$2")"
    venv=$scratch/venv
    "$1" -m venv --clear "$venv"
    cp "$root/examples/train.py" "$venv"
    cd "$venv"
    export PATH=$venv/bin${3:+:$3}
    python -m pip install --quiet --no-compile --only-binary :all: "$2[mpich,train]"
    for launcher in "mpirun -np 2 python" "pycollective run -n 2"; do
        output=$($launcher train.py)
        echo "$output"
        [[ $output == *"1797 rows, 2 ranks on shm, accuracy 98."* ]]
    done
    # The example uses few of the compiled modules.
    python -c 'import importlib, importlib.metadata
from pycollective._core import SIMD_LEVELS
for file in importlib.metadata.files("pycollective"):
    name = str(file).partition(".")[0].replace("/", ".")
    if file.suffix == ".so" and (".kernels." not in name or name.endswith(tuple(SIMD_LEVELS))):
        importlib.import_module(name)'
)

echo "==> Building the sdist"
python -m build --sdist --outdir "$scratch" . > "$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
sdist=$(echo "$scratch"/*.tar.gz)

for python in $PYTHONS; do
    echo "==> Building a wheel for $("$python" --version)"
    rm -rf "$scratch/plain" "$scratch/repaired"
    "$python" -m venv --clear "$scratch/venv"
    "$scratch/venv/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch/plain" "$sdist"
    auditwheel repair --strip --wheel-dir "$scratch/repaired" "$scratch"/plain/*.whl
    wheel=$(echo "$scratch"/repaired/*manylinux*.whl)
    auditwheel show "$wheel"
    check "$python" "$wheel" "" # so there is no compiler
    install -D -m 644 -t dist "$wheel"
done

check python "$sdist" "$PATH"
install -D -m 644 -t dist "$sdist"
ls -l dist
