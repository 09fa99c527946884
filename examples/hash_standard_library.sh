#!/bin/sh
# Hashes the source files of Python's standard library as an array, with one task for each file.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
find "$stdlib" -name site-packages -prune -o -type f -name '*.py' -print >"$work/files.txt"

slotyard run --name hash-stdlib --each-line "$work/files.txt" -- sha256sum '{entry}' >"$work/hashes.txt"

sort -k 2 "$work/hashes.txt" | sed -n 1,3p
echo "hashed $(grep -c '' "$work/hashes.txt") files in $stdlib"
