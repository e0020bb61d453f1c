#!/usr/bin/env bash
# Compiles and links every module for both kinds of Mac, with zig's clang and its macOS headers. Nothing is run.
#
# The `python` on PATH needs NumPy, Cython, setuptools and ziglang. Its headers stand in for a Mac's Python.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$PWD/build/macos
zig=$(python -c 'import ziglang; print(ziglang.__path__[0])')
mkdir -p "$folder"
echo '#include <machine/endian.h>' > "$folder/endian.h" # NumPy for Linux asks for it
export CPPFLAGS=-I$folder ZIG_GLOBAL_CACHE_DIR=$folder/cache ZIG_LOCAL_CACHE_DIR=$folder/cache

for arch in x86_64 arm64; do
    echo "==> Compiling for $arch"
    # The last -O counts. The optimiser would take most of the time, and nothing is run.
    printf '#!/bin/sh\nexec "%s" cc -target %s-macos.11.0 "$@" -O0 -fno-sanitize=all %s\n' "$zig/zig" "${arch/arm/aarch}" \
        "-Werror=implicit-function-declaration -Werror=unguarded-availability" > "$folder/cc-$arch"
    chmod +x "$folder/cc-$arch"
    ARCHFLAGS="-arch $arch" CC=$folder/cc-$arch LDSHARED="$folder/cc-$arch -shared -undefined dynamic_lookup" \
        SETUPTOOLS_EXT_SUFFIX=.so python setup.py -q build_ext --build-lib "$folder/$arch" --build-temp "$folder/objects-$arch"
    echo "$(find "$folder/$arch" -name '*.so' | wc -l) modules"
done

echo "==> Checking that a universal2 build gives AVX to its x86-64 half alone"
for set in avx2:__AVX2__ avx512:__AVX512BW__; do
    read -ra flags < <(ARCHFLAGS="-arch arm64 -arch x86_64" python -c "import setup; print(*setup.instruction_sets()['${set%:*}'])")
    printf '#if defined(__x86_64__) != defined(%s)\n#error\n#endif\n' "${set#*:}" > "$folder/probe.c"
    "$zig/zig" clang -target x86_64-apple-macos11 -arch arm64 -arch x86_64 "${flags[@]}" -Werror -fsyntax-only "$folder/probe.c"
done
