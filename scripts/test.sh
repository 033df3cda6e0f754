#!/usr/bin/env bash
# Installs evseg with its development tools, then runs ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"
cd "$root"

ruff check .
ruff format --check --quiet .
mypy
OMP_NUM_THREADS=1 pytest --quiet --numprocesses 2 --dist loadfile "$@"
