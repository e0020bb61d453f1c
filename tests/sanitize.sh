#!/usr/bin/env bash
# Runs tests on copies of the package that are built with gcc's sanitizers.
#
#     tests/sanitize.sh            both of the following, in turn
#     tests/sanitize.sh address    the suite, under AddressSanitizer and UndefinedBehaviorSanitizer
#     tests/sanitize.sh thread     threads, background calls and the control plane, under ThreadSanitizer
#
# TESTS picks the tests of the first and THREAD_TESTS those of the second, as arguments to pytest.
# The `python` on PATH needs the test extra, Cython and setuptools.
set -euo pipefail
cd "$(dirname "$0")/.."

library() { "${CC:-gcc}" -print-file-name="$1"; }

# Builds a copy in build/sanitized/$1 with the sanitizers $2, and enters it.
enter_build() {
    local copy=build/sanitized/$1
    rm -rf "$copy" && mkdir -p "$copy"
    tar -c --exclude='*.so' csrc pycollective tests bench examples docs README.md LICENSE setup.py pyproject.toml |
        tar -x -C "$copy"
    cd "$copy"
    PYCOLLECTIVE_SANITIZERS=$2 python setup.py -q build_ext -i
    export PYTHONPATH=$PWD
}

address() (
    enter_build address address,undefined
    eval "set -- ${TESTS:-}"
    ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$(library libasan.so) $(library libstdc++.so)" \
        python -m pytest -m 'not footprint' "$@"
)

thread() (
    enter_build thread thread
    # Not the tests of resources: ThreadSanitizer multiplies the memory that their arrays of 2 GiB take.
    suite="tests/core/test_counters.py tests/core/test_guards.py tests/test_conformance.py::test_threads"
    suite+=" tests/comm --ignore=tests/comm/test_resources.py"
    eval "set -- ${THREAD_TESTS:-$suite}"
    # Many tests expect a rank to fail, and would pass over its report. So reports go to files.
    mkdir races
    status=0
    # MPI's UCX library patches mmap, as ThreadSanitizer does, unless it is told not to.
    UCX_MEM_EVENTS=no TSAN_OPTIONS="log_path=$PWD/races/report suppressions=$PWD/tests/sanitize.supp exitcode=0 \
        die_after_fork=0 atexit_sleep_ms=0" \
        LD_PRELOAD="$(library libtsan.so)" \
        python -m pytest -m 'not footprint and not heavy' "$@" || status=$?
    if grep -rqs ThreadSanitizer races; then
        cat races/*
        status=1
    fi
    exit "$status"
)

case "${1:-}" in
address | thread) "$1" ;;
"") address; thread ;;
*) echo "usage: $0 [address | thread]" >&2; exit 2 ;;
esac
