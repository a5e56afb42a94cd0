# Set-up that the other scripts share. All that it installs goes under .venv/ and target/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# require PROGRAM WHAT
require() {
    command -v "$1" >/dev/null || {
        echo "error: $1 was not found; install $2" >&2
        exit 2
    }
}

has_nvidia_driver() {
    nvidia-smi >/dev/null 2>&1
}

pip_install() {
    PIP_ROOT_USER_ACTION=ignore "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# Makes .venv with PyTorch, NVRTC and the tools, unless that has been done for these versions, and puts it on PATH.
enter_python_environment() {
    local recipe
    recipe=$(cat "$root/scripts/common.sh" "$root/scripts/requirements.txt" | cksum)
    if [ "$(cat "$venv/.recipe" 2>/dev/null)" != "$recipe" ]; then
        echo "Setting up $venv" >&2
        if [ ! -x "$venv/bin/python" ]; then
            # pip's PyTorch is several gigabytes, nearly all of it for a GPU.
            if ! has_nvidia_driver && command -v micromamba >/dev/null; then
                micromamba create --yes --quiet --prefix "$venv" --channel conda-forge \
                    python=3.11 pip 'pytorch=2.13.0=cpu_mkl*' || rm -rf "$venv"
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
    (cd "$root" && maturin build --quiet --release --locked --out "$wheels")
    pip_install --force-reinstall --no-deps "$wheels"/*.whl
}

require cargo "Rust 1.94 or later"
