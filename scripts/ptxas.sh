#!/usr/bin/env bash
# Prints the path of NVIDIA's assembler of a CUDA release, which it fetches once from NVIDIA's wheels.
#
#   scripts/ptxas.sh 12.0|12.8|13.5
set -euo pipefail

case ${1:-} in
    12.0) wheel=nvidia-cuda-nvcc-cu12==12.0.140 ;;
    12.8) wheel=nvidia-cuda-nvcc-cu12==12.8.93 ;;
    13.5) wheel=nvidia-cuda-nvcc==13.5.79.post1 ;;
    *) echo "usage: $0 12.0|12.8|13.5" >&2 && exit 2 ;;
esac
folder=${XDG_CACHE_HOME:-$HOME/.cache}/neox8/ptxas-$1
if [ ! -d "$folder" ]; then
    echo "Installing with pip: $wheel" >&2
    python3 -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-deps \
        --upgrade --target "$folder.part" "$wheel" >&2
    mv "$folder.part" "$folder"
fi
ls "$folder"/nvidia/*/bin/ptxas
