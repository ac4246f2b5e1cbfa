#!/bin/bash
# usage: debian.sh FOLDER SUITE ARCHITECTURE PACKAGE...
# Unpacks just these packages of a Debian suite in FOLDER/root. apt gets a state of its own, so the
# system's is left alone.
set -euo pipefail
folder=$(realpath -m "$1") suite=$2 architecture=$3
shift 3
state=$folder/apt
mkdir -p "$state"/{lists/partial,cache/archives/partial,none}
touch "$state/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
    "http://deb.debian.org/debian $suite main" > "$state/sources.list"
apt=(apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture"
    -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none
    -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/none"
    -o Dir::State::lists="$state/lists" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state/cache")
"${apt[@]}" update
(cd "$state" && "${apt[@]}" download "$@")
for package in "$state"/*.deb; do dpkg-deb -x "$package" "$folder/root"; done
(cd "$state" && ls ./*.deb) > "$folder/packages.txt"
rm -r "$state"
