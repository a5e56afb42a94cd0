# Gets what the tests of AMD's targets need into target/amd-tools, and tells them where it is.

use_amd_tools() {
    local prefix=$root/target/amd-tools recipe
    recipe=$(cksum <"$root/scripts/amd-tools.sh")
    if [ "$(cat "$prefix/.recipe" 2>/dev/null)" != "$recipe" ]; then
        echo "Setting up $prefix" >&2
        rm -rf "$prefix"
        micromamba create --yes --quiet --no-pyc --prefix "$prefix/rocm" --channel conda-forge hip-runtime-amd=6.3.3
        micromamba create --yes --quiet --no-pyc --prefix "$prefix/llvm" --channel conda-forge clang=22 lld=22 llvm-tools=22
        # That ROCm comes without HIP's headers. These two versions of Triton carry those of ROCm 6.2 and 7.1.
        for version in 3.3.1 3.9.0; do
            pip_install --no-deps --target "$prefix/triton" "triton==$version"
            mv "$prefix/triton/triton/backends/amd/include" "$prefix/headers-$version"
            rm -rf "$prefix/triton"
        done
        echo "$recipe" >"$prefix/.recipe"
    fi
    export SKINNYGEMM_ROCM_LIBS=${SKINNYGEMM_ROCM_LIBS:-$prefix/rocm/lib}
    export SKINNYGEMM_TEST_LLVM=$prefix/llvm/bin
    SKINNYGEMM_TEST_HIP_HEADERS=$(printf '%s:' "$prefix"/headers-*)$prefix/rocm/include
    export SKINNYGEMM_TEST_HIP_HEADERS
}
