# shellcheck shell=bash
# For the scripts that test deploy/ on real servers. It gives them the folder $work, which goes when they end.
# shellcheck source=scripts/lib.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/lib.sh"

# Makes sure of the program $1. Unless it is on the PATH, it comes from conda-forge's package $2 at version $3.
from_conda_forge() {
  local program=$1 package=$2 version=$3
  ! command -v "$program" >/dev/null || return 0
  cached "$cache/$package-$version" install_with_micromamba
  PATH=$PATH:$cache/$package-$version/bin
}

install_with_micromamba() {
  have micromamba || die "there is no $program. Put it on the PATH, or have it fetched by installing micromamba:" \
    "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
  say "Installing $package $version into $1..."
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "$package=$version"
}

# Prints $1 different ports that are free on loopback.
free_ports() {
  python3 -c '
import socket, sys
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]))]))' "$1"
}

# Runs a server in the background, with its output in $work/$1.log. It does not outlive this script.
start_server() {
  setpriv --pdeathsig KILL "${@:2}" </dev/null &>"$work/$1.log" &
  servers+=($!) server_names+=("$1")
}

fail() {
  say "FAILED: $*"
  exit 1
}

passed() { echo "ok: $*"; }

# usage: expect WHAT ACTUAL EXPECTED
expect() { [[ $2 == "$3" ]] || fail "$1 is ${2@Q}, and should be ${3@Q}"; }

# usage: expect_in WHAT TEXT PART
expect_in() { [[ $2 == *"$3"* ]] || fail "$1 is ${2@Q}, and should contain ${3@Q}"; }

# Repeats a command until it succeeds. usage: wait_for WHAT SECONDS CMD...
wait_for() {
  local index deadline=$((SECONDS + $2))
  until "${@:3}" &>"$work/last-attempt"; do
    for index in "${!servers[@]}"; do
      kill -0 "${servers[index]}" 2>/dev/null || fail "${server_names[index]} has ended"
    done
    ((SECONDS < deadline)) || fail "waited $2 s for $1. $(<"$work/last-attempt")"
    sleep 1
  done
}

clean_up() {
  local status=$? name index
  if ((status)); then
    for name in "${server_names[@]}"; do
      say "The end of the log of $name:"
      tail -n 10 "$work/$name.log" | cut -c -300 >&2
    done
  fi
  # Their data is thrown away, so there is nothing that they need to finish.
  for index in "${!servers[@]}"; do
    { kill -KILL "${servers[index]}" && wait "${servers[index]}"; } 2>/dev/null || true
  done
  if declare -F after_servers >/dev/null; then after_servers "$status" || true; fi
  rm -rf "$work"
}

install_packages python3:python3 curl:curl flock:util-linux setpriv:util-linux
servers=() server_names=()
work=$(realpath "$(mktemp -d)")
trap clean_up EXIT
export no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
