#!/usr/bin/env bash
# Lets the `cube-cpu`, `cuda` and `rocm` features link Debian's LLVM 22, in place of the LLVM 23 that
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
libraries=$("$real" --libdir)
# Cargo rebuilds when the mark changes: after a change to this script or to Debian's packages.
mark=$bundle/.tracel-llvm-installed
state=$({ cat "$0"; stat -c '%n %s %Y' "$libraries"/*.a; } | cksum)
if [ "$(cat "$mark" 2>/dev/null)" != "$state" ]; then
    rm -rf "$bundle"
    mkdir -p "$bundle"/{bin,lib}
    ln -s "$libraries"/*.a "$bundle/lib"

    # With a driver of CUDA 13.1 or later, CubeCL asks for a PTX version that LLVM 22 lacks. LLVM
    # would then take the card's oldest, and abort on Turing's tensor cores. So its entry point is
    # wrapped, to ask for 9.0.
    target=$bundle/lib/libLLVMTarget.a
    rm "$target"
    objcopy --redefine-sym LLVMCreateTargetMachine=createTargetMachineAsAsked \
        "$libraries/libLLVMTarget.a" "$target"
    cc -x c -c -fPIC -O1 -o "$bundle/lib/newest_ptx.o" - <<'SOURCE'
#include <stdio.h>
typedef const char *text;
void *createTargetMachineAsAsked(void *, text, text, text, int, int, int);

void *LLVMCreateTargetMachine(void *target, text triple, text cpu, text features, int level,
                              int relocation, int model) {
    int version;
    if (features && sscanf(features, "+ptx%d", &version) == 1 && version > 90) features = "+ptx90";
    return createTargetMachineAsAsked(target, triple, cpu, features, level, relocation, model);
}
SOURCE
    ar rs "$target" "$bundle/lib/newest_ptx.o"

    # llvm-sys takes library names only, and Debian gives libz3 as a full path.
    cat >"$bundle/bin/llvm-config" <<SCRIPT
#!/usr/bin/env bash
set -o pipefail
"$real" "\$@" | sed -E 's#/[^ ]*/libz3\\.so#-lz3#; s#$libraries\\b#$bundle/lib#g'
SCRIPT
    chmod +x "$bundle/bin/llvm-config"
    echo "$state" >"$mark"
fi
echo "$home"
