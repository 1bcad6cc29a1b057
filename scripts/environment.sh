# Sourced by the other scripts. Sets $root and $venv, and installs the tested versions there when they are missing
# or have changed. PYTHON picks the interpreter; AUDIOBENCH_VENV picks the folder.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${AUDIOBENCH_VENV:-$root/.venv}

wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$root/scripts/constraints.txt"; } | cksum)
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "audiobench needs Python 3.10 or later. Set PYTHON to one." >&2
        exit 2
    fi
    echo "Installing into $venv (the first time: about 7 GB and a few minutes)" >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --disable-pip-version-check \
        --constraint "$root/scripts/constraints.txt" --editable "${root}[dev]" >"$venv/install.log" 2>&1 || {
        tail -n 20 "$venv/install.log" >&2
        echo "The install failed. The whole log is $venv/install.log" >&2
        exit 1
    }
    echo "$wanted" >"$venv/installed"
fi
