# Sourced by the other scripts. Sets $root, $venv and $python, and installs the tested versions when they are missing
# or have changed; with extras=dev, the development tools too. PYTHON picks the interpreter, AUDIOBENCH_VENV the
# folder, and AUDIOBENCH_TORCH the build of torch, which otherwise follows the GPU's driver.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${AUDIOBENCH_VENV:-$root/.venv}

install_if_needed() {
    local python=${PYTHON:-python3} pins wanted
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "audiobench needs Python 3.10 or later. Set PYTHON to one." >&2
        exit 2
    fi
    pins=$("$python" "$root/scripts/install.py" --pins "$venv/pins.txt")
    wanted=$({ echo "$root" "$pins"; cat "$root/pyproject.toml"; } | cksum)
    case $(cat "$venv/installed" 2>/dev/null) in "$wanted dev" | "$wanted ${extras:-}") return ;; esac

    echo "Installing into $venv, with $(grep '^torch==' <<<"$pins") (the first time: about 7 GB and a few minutes)" >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    echo "$pins" >"$venv/pins.txt"
    "$venv/bin/python" -m pip install --disable-pip-version-check \
        --constraint "$venv/pins.txt" --editable "$root${extras:+[$extras]}" >"$venv/install.log" 2>&1 || {
        tail -n 20 "$venv/install.log" >&2
        echo "The install failed. The whole log is $venv/install.log" >&2
        exit 1
    }
    echo "$wanted ${extras:-}" >"$venv/installed"
}

# A GPU host may have no network. With offline=yes, a Python that has torch and DALI is used as it is.
python=$venv/bin/python
if [ "${offline:-}" = yes ] && [ ! -e "$venv/installed" ] && "${PYTHON:-python3}" -c 'import torch, nvidia.dali' 2>/dev/null; then
    python=${PYTHON:-python3}
    return
fi

mkdir -p "$venv"
{
    flock 9 2>/dev/null || true  # srun starts every task at once
    install_if_needed
} 9<"$venv"
