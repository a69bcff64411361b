#!/usr/bin/env bash
# Gradescope runs this once, to build the image. The image's Python may be too old, so uv provides ours.
set -euo pipefail
cd "$(dirname "$0")"

if ! python3 -c 'import ensurepip, venv' 2>/dev/null; then
    apt-get update
    apt-get install --yes python3 python3-venv
fi
python3 -m venv bootstrap
bootstrap/bin/python -m pip install --quiet uv
bootstrap/bin/uv venv --seed --python "$(cat python-version.txt)" venv
wheels=(dlt_companion-*.whl)
venv/bin/python -m pip install --quiet --constraint constraints.txt "./${wheels[0]}[course]"
