#!/usr/bin/env bash
# Builds and tests on Python 3.10, with every lower bound of pyproject.toml as the only version allowed.
#
# OLDEST_PYTHON is that Python. Its own packages are seen too, so a CPU build of torch in it saves
# downloading one for CUDA. TESTS picks the tests, as arguments to pytest. CuPy needs a GPU, and is left out.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${OLDEST_PYTHON:-python3.10}
folder=$PWD/build/oldest
requirements=("$python" tests/builds/requirements.py --oldest)

mkdir -p "$folder/tree"
"${requirements[@]}" build > "$folder/build.txt"
"${requirements[@]}" test torch spark ray dask > "$folder/test.txt"

echo "==> Installing the oldest versions"
[ -d "$folder/builder" ] || "$python" -m venv "$folder/builder"
[ -d "$folder/venv" ] || "$python" -m venv --system-site-packages "$folder/venv"
"$folder/builder/bin/python" -m pip install --quiet --no-compile --requirement "$folder/build.txt"
"$folder/venv/bin/python" -m pip install --quiet --no-compile --requirement "$folder/test.txt"

echo "==> Compiling a copy with the oldest tools"
tar -c --exclude='*.so' --exclude=__pycache__ csrc pycollective tests bench examples docs ./*.md LICENSE setup.py \
    pyproject.toml | tar -x -C "$folder/tree"
cd "$folder/tree"
"$folder/builder/bin/python" setup.py -q build_ext -i

# As an editable install would, but without compiling again.
export PATH=$folder/venv/bin:$PATH
unset PYTHONPATH
pwd > "$folder/venv/lib/python3.10/site-packages/pycollective.pth"
printf '#!/bin/sh\nexec "%s" -m pycollective "$@"\n' "$folder/venv/bin/python" > "$folder/venv/bin/pycollective"
chmod +x "$folder/venv/bin/pycollective"

echo "==> Testing"
eval "set -- ${TESTS:---numprocesses 2 --dist loadfile}"
python -m pytest "$@"
