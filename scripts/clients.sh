# shellcheck shell=bash
# For the scripts that run other people's Python packages against a server, with pytest.
# shellcheck source=scripts/lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/lib.sh"

export PIP_DISABLE_PIP_VERSION_CHECK=1

# Sets `venv` to an environment of the Python $1 with exactly the packages of $2/requirements.txt.
install_requirements() {
  local python=$1 requirements=$2/requirements.txt
  venv=$cache/${2##*/}-python-$("$python" -VV | digest - "$requirements")
  cached "$venv" fill_venv
}

fill_venv() {
  say "Installing $requirements into $1..."
  "$python" -m venv "$1" && "$1/bin/pip" install --quiet --no-deps --no-compile --requirement "$requirements"
}

# Ends the script with the tests in FOLDER. Call install_requirements and set_up_for_tests first.
# usage: run_pytest FOLDER [WRAPPER]... -- [FILTER [PYTEST ARGUMENT]...]
run_pytest() {
  local wrapper=()
  cd "$1" || exit
  while shift && [[ $1 != -- ]]; do wrapper+=("$1"); done
  shift
  # Only cinderbox runs there. The clients' interpreters would crawl in an emulated host.
  make_launcher
  LAUNCHER=$(python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))' "${launcher[@]}")
  # Only what is imported gets compiled, and none of it lands in the checkout.
  export LAUNCHER PYTHONPYCACHEPREFIX=$venv/bytecode
  exec "${wrapper[@]}" "$venv/bin/python" -m pytest -k "${1:-}" ${1:+-m ''} "${@:2}"
}
