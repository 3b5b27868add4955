#!/usr/bin/env bash
# Lets the `cube-cpu` and `cuda` features link Debian's LLVM 22, in place of the LLVM 23 that
# their build downloads from GitHub. Prints the folder to build with as XDG_DATA_HOME:
#
#     XDG_DATA_HOME=$(scripts/debian-llvm.sh) cargo build --release --features cuda
#
# The stand-in lives in a folder of its own: in the user's data folder it would mask the real
# download for every other project.
set -euo pipefail

if ! real=$(command -v llvm-config-22); then
    echo "llvm-config-22 not found: install llvm-22-dev, libpolly-22-dev and libzstd-dev" >&2
    exit 1
fi

home=${XDG_CACHE_HOME:-$HOME/.cache}/neox8/llvm
bundle=$home/tracel/tracel-llvm-23.1.0-4
if [ ! -e "$bundle/.tracel-llvm-installed" ]; then
    mkdir -p "$bundle/bin"
    # llvm-sys takes library names only, and Debian gives libz3 as a full path.
    cat >"$bundle/bin/llvm-config" <<SCRIPT
#!/usr/bin/env bash
set -o pipefail
"$real" "\$@" | sed -E 's#/[^ ]*/libz3\\.so#-lz3#'
SCRIPT
    chmod +x "$bundle/bin/llvm-config"
    touch "$bundle/.tracel-llvm-installed"
fi
echo "$home"
