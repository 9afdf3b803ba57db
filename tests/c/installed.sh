#!/usr/bin/env bash
# installed.sh BUILD: installs it, and builds the examples with only what pkg-config says.
set -euo pipefail
examples=$(realpath "$(dirname "$0")/../../examples")
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT

cmake --install "$1" --prefix "$place/prefix"
cd "$place"
PKG_CONFIG_LIBDIR=$(dirname "$(find "$place" -name ucmkv.pc)")
export PKG_CONFIG_LIBDIR
grep -Fx "version = \"$(pkg-config --modversion ucmkv)\"" "$examples/../pyproject.toml"
read -ra flags <<<"$(pkg-config --cflags --libs ucmkv)"
cc "$examples/round_trip.c" "${flags[@]}" -o round_trip
cc -shared -fPIC -D_GNU_SOURCE "$examples/tier/flat.c" "${flags[@]}" -o flat.so
LD_LIBRARY_PATH=$(pkg-config --variable=libdir ucmkv) ./round_trip "$place/store"
