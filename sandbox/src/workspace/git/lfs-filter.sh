#!/bin/sh
# Stands in for git-lfs as the filter of a guest's repository. It uses the same folder of objects, and no network.
# usage: lfs-filter clean|smudge
set -eu
objects=$(git rev-parse --git-common-dir)/lfs/objects
mkdir -p "$objects"
file=$(mktemp "$objects/incoming.XXXXXX")
trap 'rm -f "$file"' EXIT
cat >"$file"
size=$(($(wc -c <"$file")))

path_of() { echo "$objects/$(echo "$1" | sed 's|^\(..\)\(..\)|\1/\2/&|')"; }

pointed=
if [ "$size" -le 1024 ] && grep -q '^version https://git-lfs' "$file"; then
  pointed=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$file")
fi

if [ "$1" = smudge ] && [ "$pointed" ] && [ -f "$(path_of "$pointed")" ]; then
  cat "$(path_of "$pointed")"
elif [ "$1" = clean ] && [ ! "$pointed" ] && [ "$size" != 0 ]; then
  oid=$(sha256sum <"$file" | cut -c -64)
  object=$(path_of "$oid")
  mkdir -p "${object%/*}"
  chmod 644 "$file"
  mv -f "$file" "$object"
  printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' "$oid" "$size"
else
  cat "$file"
fi
