#!/bin/sh
# Runs in the guest. Prints a bundle of a repository's new commits, or nothing if it has none.
# With `lfs`, it prints the SHA-256 of each file of Git LFS that those commits add.
# usage: commits.sh bundle|lfs FOLDER MORE_PATH
export GIT_DIR="$2/.git" PATH="$3$PATH"
# It has a line ^ID for each of the host's refs.
known=$GIT_DIR/cinderbox/known
mode=$1

# Whether these refs, or those in these folders, hold a commit that the host's did not. It needs no git.
have_moved() {
  for ref; do
    if [ -d "$ref" ]; then
      have_moved "$ref"/* && return
    elif [ -f "$ref" ] && read -r id _ <"$ref"; then
      case $id in
        *[!0-9a-f]*) ;;
        *) case $ids in *"$id"*) ;; *) return 0 ;; esac ;;
      esac
    fi
  done
  return 1
}

if ! common=$(git rev-parse --git-common-dir); then
  ids=$(cat "$known" 2>/dev/null)
  ! have_moved "$GIT_DIR/HEAD" "$GIT_DIR/refs/heads" "$GIT_DIR/refs/stash"
  exit
fi
if [ -f "$known" ]; then
  set -- --stdin
elif [ -f "$common/cinderbox/known" ]; then
  # A worktree that the guest has added. Its commits are in the bundle of the main one.
  exit
else
  # The guest's own repository. What it has cloned is safe elsewhere.
  known=/dev/null
  set -- --not --remotes
fi

# Only the newest stash has a ref. The others get theirs in a passing worktree, so that the repository stays as it is.
if stashes=$(git rev-list --walk-reflogs --skip=1 refs/stash -- 2>/dev/null) && [ "$stashes" ]; then
  view=$(mktemp -d) && mkdir -p "$view/refs/worktree" && cp "$GIT_DIR/HEAD" "$view" || exit
  trap 'rm -rf "$view"' EXIT
  echo "$common" >"$view/commondir"
  number=0
  for id in $stashes; do
    number=$((number + 1))
    echo "$id" >"$view/refs/worktree/stash-$number"
  done
  GIT_DIR=$view
fi

new=$(git rev-list -n 1 --ignore-missing --all "$@" <"$known") || exit
[ "$new" ] || exit 0
if [ "$mode" = bundle ]; then
  [ ! -e "$common/cinderbox/standalone" ] || set --
  git bundle create -q - --ignore-missing --all "$@" <"$known"
elif [ -d "$common/lfs/objects" ]; then
  git log -p -m --text --no-ext-diff --no-textconv --no-color --format= --ignore-missing --all "$@" <"$known" |
    LC_ALL=C sed -n 's|^+oid sha256:\(\([0-9a-f]\{2\}\)\([0-9a-f]\{2\}\)[0-9a-f]\{60\}\)$|\1 \2/\3/\1|p' | sort -u |
    while read -r id path; do [ ! -f "$common/lfs/objects/$path" ] || echo "$id"; done
fi
