#!/usr/bin/env bash
# Installs evseg into a new environment outside the checkout, and runs predict, train and evaluate there.
# Usage: scripts/check_install.sh [REQUIREMENT]   (default: a wheel built from the checkout)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch_directory=$(mktemp -d)
trap 'rm -rf "$scratch_directory"' EXIT
cd "$scratch_directory"

"${PYTHON:-python3}" -m venv venv
source venv/bin/activate
[ $# -gt 0 ] || pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir . "$root"
pip install --quiet --disable-pip-version-check torch==2.13.0 "${1:-$(ls ./evseg-*.whl)}"

python -c "import pathlib, evseg.data.synthetic as s; s.write_glands(pathlib.Path('data'), train=6, test=2)"
evseg predict data/testA_1.bmp -o shipped
evseg train data -o model --bundle glas_segmentation --method red --epochs 1 --steps_per_epoch 2 --pretrained ''
evseg evaluate data -m model -o scores
test -s shipped/testA_1/testA_1_uncertainty.tif -a -s shipped/report.html -a -s scores/metrics.json
echo "The installed package passed the smoke test."
