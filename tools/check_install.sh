#!/usr/bin/env bash
# Installs the wheel, and the last commit by its git URL, into empty environments outside the
# checkout, and runs the demo from each. The arguments are Python versions or interpreters.
set -euo pipefail
checkout="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
uv="${UV:-uv}"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

unset PYTHONPATH VIRTUAL_ENV
# Empty at first, as a new user's is, and then shared.
export PYTENSOR_FLAGS="base_compiledir=$scratch/compiled"
# uv sees only those of pyenv's versions that are selected or on PATH.
if command -v pyenv >/dev/null; then
    for directory in "$(pyenv root)"/versions/*/bin; do PATH="$PATH:$directory"; done
fi

# The wheel is built from the source archive, so this checks that too.
"$uv" build --quiet --python "$1" --out-dir dist "$checkout"

for python in "$@"; do
    for source in "$scratch"/dist/*.whl "git+file://${checkout// /%20}"; do
        "$uv" venv --quiet --clear --python "$python" env
        "$uv" pip install --quiet --python env "$source"
        for file in py.typed __init__.pyi report/page.html report/style.css; do
            ls env/lib/*/site-packages/bayes_gpua/"$file" >/dev/null
        done
        if ! env/bin/bayes-gpua demo >output 2>errors || [[ -s errors ]] ||
            ! grep -q "Context strength" output; then
            cat output errors
            echo "The demo failed or warned, on Python $python from $source." >&2
            exit 1
        fi
        echo "ok: $(env/bin/python --version), ${source#"$scratch"/dist/}"
    done
done
