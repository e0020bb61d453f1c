#!/usr/bin/env bash
# Cross-compiles for arm64 Linux, and runs tests under qemu-user.
#
# It needs Debian on x86-64, with qemu-user and gcc-aarch64-linux-gnu, and no privileges. The `python` on
# PATH needs the test extra, Cython and setuptools. TESTS picks the tests, as arguments to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$PWD/build/arm64
root=$folder/root
venv=$folder/venv

for program in apt-get qemu-aarch64 aarch64-linux-gnu-gcc; do
    command -v $program > /dev/null ||
        { echo "$program is missing. On Debian: apt-get install qemu-user gcc-aarch64-linux-gnu" >&2; exit 2; }
done

fetch_python() {
    local apt=$folder/apt
    mkdir -p "$apt/lists/partial" "$apt/archives/partial" && touch "$apt/status"
    local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Debug::NoLocking=1
        -o Dir::State::lists="$apt/lists" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends python3-minimal libpython3-dev libstdc++6
    for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root.partial"; done
    mv "$root.partial" "$root"
    rm -r "$apt"
}

# Its python is a script, so that a process can start another with no binfmt_misc.
make_environment() {
    mkdir -p "$venv/bin"
    echo "home = $root/usr/bin" > "$venv/pyvenv.cfg"
    printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L "%s" -0 "$0" "%s" "$@"\n' "$root" "$root/usr/bin/$name" \
        > "$venv/bin/python"
    chmod +x "$venv/bin/python"
    ln -sf "$(command -v mpirun)" "$(command -v hydra_pmi_proxy)" "$venv/bin" # the launcher need not be emulated
    python tests/builds/requirements.py > "$folder/requirements.txt"
    local wheels=(--quiet --python-version "${name#python}" --only-binary :all:
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64)
    python -m pip install "${wheels[@]}" --upgrade --target "$packages" \
        --requirement "$folder/requirements.txt" ml_dtypes psutil pytest pytest-mpi pytest-timeout
    python -m pip download "${wheels[@]}" --dest "$folder/mpich" mpich # --target would drop its libraries
    python -m zipfile --extract "$folder"/mpich/*.whl "$folder/mpich"
    cp -r "$folder"/mpich/*.data/data/lib "$venv"
    rm -r "$folder/mpich"
    touch "$venv/.installed"
}

echo "==> Fetching Python and NumPy for arm64"
[ -d "$root" ] || fetch_python
name=$(readlink "$root/usr/bin/python3")
packages=$venv/lib/$name/site-packages
[ "$venv/.installed" -nt pyproject.toml ] || make_environment

echo "==> Compiling" # beside the modules for this machine, whose names end differently
python setup.py -q build_ext -i
SETUPTOOLS_EXT_SUFFIX=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))') \
    _PYTHON_HOST_PLATFORM=linux-aarch64 CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
    CPPFLAGS="-I$root/usr/include/$name -I$packages/numpy/_core/include -idirafter $root/usr/include" \
    python setup.py -q build_ext -i

export PYTHONPATH=$PWD
echo "==> Comparing the kernels' bits"
python -m tests.builds.kernel_bits > "$folder/x86_64.txt"
"$venv/bin/python" -m tests.builds.kernel_bits > "$folder/arm64.txt"
diff "$folder/x86_64.txt" "$folder/arm64.txt"
echo "$(wc -l < "$folder/arm64.txt") kernels give the same bits"

echo "==> Running a job with a rank on each processor"
(
    export PYCOLLECTIVE_SIZE=2 PYCOLLECTIVE_TOKEN=arm64 PYCOLLECTIVE_TRANSPORT=tcp PYCOLLECTIVE_JOIN_TIMEOUT=60
    export PYCOLLECTIVE_ADDRESS=$(python -c 'from tests.processes import free_address; print(free_address())')
    PYCOLLECTIVE_RANK=0 python tests/values/longdouble_job.py &
    PYCOLLECTIVE_RANK=1 "$venv/bin/python" tests/values/longdouble_job.py
    wait $!
)

echo "==> Testing"
export MPIR_CVAR_CH4_CMA_ENABLE=0 UCX_TLS=self,posix # the emulator has no process_vm_readv
suite="tests/core/test_kernels.py tests/test_conformance.py::test_processes[{shm,tcp,mpi}-2]"
set -f
eval "set -- ${TESTS:-$suite}"
"$venv/bin/python" -m pytest "$@"
