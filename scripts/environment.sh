# Sourced by the other scripts: creates and activates .venv (or $EVSEG_VENV), and installs evseg with the extras "$1".
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${EVSEG_VENV:-$root/.venv}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
source "$venv/bin/activate"
echo "Installing evseg into $venv"
python -m pip install --quiet --disable-pip-version-check torch==2.13.0 --editable "$root${1:-}"
