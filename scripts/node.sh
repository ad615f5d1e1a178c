# shellcheck shell=bash disable=SC2154 # Source lib.sh first.
# Node.js, for the JavaScript SDK and the linter.

node_release=v24.16.0
export npm_config_update_notifier=false npm_config_audit=false npm_config_fund=false

# The oldest that the JavaScript SDK supports.
node_is_recent() { have node && have npm && printf '%s\n' v22.19.0 "$(node --version)" | sort --check=quiet -V; }

# Debian's Node.js is too old.
install_node() {
  say "Installing Node.js $node_release into $1..."
  if have micromamba; then
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge "nodejs=${node_release#v}"
  else
    mkdir "$1" && curl --proto =https -fsS "https://nodejs.org/dist/$node_release/node-$node_release-linux-x64.tar.xz" |
      tar -xJ -C "$1" --strip-components 1
  fi
}

use_recent_node() {
  ! node_is_recent || return 0
  install_packages curl:curl xz:xz-utils
  cached "$cache/node-$node_release" install_node
  PATH=$cache/node-$node_release/bin:$PATH
}
