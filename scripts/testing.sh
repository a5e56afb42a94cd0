# Set-up that scripts/test and scripts/test-targets share.

. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
. "$root/scripts/amd-tools.sh"
require c++ "a C++17 compiler, which builds the GPU kernels for the host"
cd "$root"

commit=$(git rev-parse HEAD 2>/dev/null) || commit=0
export SKINNYGEMM_TEST_ROTATION=${SKINNYGEMM_TEST_ROTATION:-$((16#${commit:0:4}))}
[ "${SKINNYGEMM_TEST_SET:-}" = all ] || echo "The sample is SKINNYGEMM_TEST_ROTATION=$SKINNYGEMM_TEST_ROTATION" >&2

rust_tests=(cargo test --locked --workspace --exclude skinnygemm-python "${test_features[@]}")

install_tools() {
    enter_python_environment
    # With this set, a missing NVRTC fails the compile tests instead of skipping them.
    local libraries
    libraries=$(printf '%s:' "$venv"/lib/python3*/site-packages/nvidia/*/lib)
    export SKINNYGEMM_CUDA_LIBS=${SKINNYGEMM_CUDA_LIBS:-${libraries%:}}
    # The NVRTC that PyTorch 2.4 brings. There is none for Arm.
    if [ "$(uname -m)" = x86_64 ]; then
        export SKINNYGEMM_TEST_OLD_NVRTC=$root/target/old-nvrtc/nvidia/cuda_nvrtc/lib
        [ -d "$SKINNYGEMM_TEST_OLD_NVRTC" ] || pip_install --target target/old-nvrtc nvidia-cuda-nvrtc-cu12==12.1.105
    fi
    if ! has_conda_tools; then
        echo "SKIPPED: the tests of AMD's compilers, which need micromamba and x86-64" >&2
    # A machine with an AMD card has a ROCm of its own, which ours must not replace.
    elif [ ! -e /dev/kfd ]; then
        use_amd_tools
    fi
}

# Installing mostly waits for downloads, so the build runs beside it.
build_and_install() {
    in_background "build the Rust tests" "${rust_tests[@]}" --no-run --quiet
    stage "install the tools" install_tools
    finish_background
}

# The wheel must have been built.
test_arm_and_vllm() {
    if ! has_conda_tools; then
        echo "SKIPPED: the tests of NEON and of the vLLM plugin, which need micromamba and x86-64" >&2
        return
    fi
    # The plugin's tests leave a core free.
    SKINNYGEMM_WHEEL=$(echo "$root"/target/wheel-for-venv/*.whl) in_background "vLLM" scripts/test-vllm
    stage "Arm" scripts/test-arm
    finish_background
}
