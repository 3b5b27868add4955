#!/usr/bin/env bash
# Prints a folder that has NVIDIA's assembler and libdevice: a CUDA toolkit, or else conda-forge's
# packages, which it installs if there is a micromamba.
set -euo pipefail

own=${XDG_CACHE_HOME:-$HOME/.cache}/neox8/cuda-13.2
packages=(cuda-nvcc-tools=13.2 cuda-nvvm-tools=13.2)

for folder in "${CUDA_PATH:-}" "$own" /usr/local/cuda /opt/cuda; do
    if [ -x "$folder/bin/ptxas" ] && [ -f "$folder/nvvm/libdevice/libdevice.10.bc" ]; then
        echo "$folder"
        exit
    fi
done

if ! command -v micromamba >/dev/null; then
    echo "ptxas not found. Set CUDA_PATH to a CUDA toolkit, 12.8 or later, or install micromamba," >&2
    echo "with which this script fetches ${packages[*]} from conda-forge." >&2
    exit 1
fi
echo "Installing with micromamba: ${packages[*]}" >&2
micromamba create --yes --quiet --prefix "$own" --override-channels --channel conda-forge "${packages[@]}" >&2
echo "$own"
