# Set-up that the other scripts share. All that it installs goes under .venv/ and target/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
# conda-forge's PyTorch for CPUs. Every environment has the same, so micromamba gets it once and links its files.
pytorch=(python=3.13 pip 'pytorch=2.14.1=cpu_mkl*')

# With SKINNYGEMM_TEST_BUILD, the wheel and the C library are made from the build of the Rust tests.
test_features=(--features skinnygemm-checkpoint/test-build)
if [ -n "${SKINNYGEMM_TEST_BUILD:-}" ]; then
    build_options=(--profile dev "${test_features[@]}") build_folder=debug
else
    build_options=(--release) build_folder=release
fi

# require PROGRAM WHAT
require() {
    command -v "$1" >/dev/null || {
        echo "error: $1 was not found; install $2" >&2
        exit 2
    }
}

# stage NAME COMMAND...: runs the command, and says how long it took.
stage() {
    local name=$1 start=$SECONDS
    shift
    "$@"
    printf '== %s: %d min %02d s\n' "$name" $(((SECONDS - start) / 60)) $(((SECONDS - start) % 60)) >&2
}

# in_background NAME COMMAND...: a stage that runs beside those that follow, until finish_background, which
# shows its output.
in_background() {
    background_log=$(mktemp)
    stage "$@" >"$background_log" 2>&1 &
    background=$!
    trap 'kill $background 2>/dev/null || true; rm "$background_log"' EXIT
}

finish_background() {
    local status=0
    wait $background || status=$?
    cat "$background_log" && rm "$background_log"
    trap - EXIT
    return $status
}

has_conda_tools() {
    command -v micromamba >/dev/null && [ "$(uname -m)" = x86_64 ]
}

has_nvidia_driver() {
    nvidia-smi >/dev/null 2>&1
}

# Python compiles the modules that it imports, which are few of those that these packages bring. It must keep the
# bytecode, which many containers forbid, or every process that a test starts would compile transformers again.
unset PYTHONDONTWRITEBYTECODE

pip_install() {
    PIP_ROOT_USER_ACTION=ignore "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

# Makes .venv with PyTorch, NVRTC and the tools, unless that has been done for these versions, and puts it on PATH.
enter_python_environment() {
    local recipe
    recipe=$({ echo "${pytorch[*]}" && cat "$root/scripts/requirements.txt"; } | cksum)
    if [ "$(cat "$venv/.recipe" 2>/dev/null)" != "$recipe" ]; then
        echo "Setting up $venv" >&2
        if [ ! -x "$venv/bin/python" ]; then
            # pip's PyTorch is several gigabytes, nearly all of it for a GPU.
            if ! has_nvidia_driver && command -v micromamba >/dev/null; then
                micromamba create --yes --quiet --no-pyc --prefix "$venv" --channel conda-forge "${pytorch[@]}" ||
                    rm -rf "$venv"
            fi
            [ -x "$venv/bin/python" ] || { require python3 "Python 3.10 or later" && python3 -m venv "$venv"; }
        fi
        pip_install torch --requirement "$root/scripts/requirements.txt"
        compgen -G "$venv/lib/python3*/site-packages/nvidia/*/lib/libnvrtc.so.*" >/dev/null ||
            pip_install nvidia-cuda-nvrtc==13.0.88
        echo "$recipe" >"$venv/.recipe"
    fi
    export PATH=$venv/bin:$PATH
}

# Builds the wheel and installs it in .venv.
install_wheel() {
    local wheels=$root/target/wheel-for-venv
    rm -rf "$wheels"
    (cd "$root" && maturin build --quiet "${build_options[@]}" --locked --out "$wheels")
    pip_install --force-reinstall --no-deps "$wheels"/*.whl
}

require cargo "Rust 1.94 or later"
