#!/usr/bin/env bash
# Prints the folder of llama.cpp's programs, which it fetches once from conda-forge with micromamba.
set -euo pipefail

folder=${XDG_CACHE_HOME:-$HOME/.cache}/neox8/llama.cpp
if [ ! -x "$folder/bin/llama-completion" ]; then
    echo "Installing with micromamba: llama.cpp" >&2
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge 'llama.cpp=9222=cpu*' >&2
fi
echo "$folder/bin"
