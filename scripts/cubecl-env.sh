# Sourced from the repository root: installs what the CubeCL backends and MPI need to build and to
# run without a GPU, and points the build at it. Where the system has no LLVM 22 package, CubeCL's
# build downloads an LLVM of its own. `also_install` names further packages.

if command -v apt-get >/dev/null; then
    missing=()
    for package in g++ llvm-22-dev libpolly-22-dev liblld-22-dev libzstd-dev zlib1g-dev mesa-vulkan-drivers \
        libvulkan1 libopenmpi-dev openmpi-bin libclang-dev procps ${also_install:-}; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    if [ "${#missing[@]}" -gt 0 ]; then
        echo "Installing with apt: ${missing[*]}" >&2
        root=()
        [ "$(id -u)" -eq 0 ] || root=(sudo)
        "${root[@]}" apt-get update -qq
        if ! apt-cache show llvm-22-dev >/dev/null 2>&1; then
            echo "This release has no llvm-22-dev; the build will download LLVM." >&2
            mapfile -t missing < <(printf '%s\n' "${missing[@]}" | grep -v -e -22-dev)
        fi
        "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
    fi
else
    echo "There is no apt here, so nothing is installed. The Vulkan tests need a Vulkan driver, and those of MPI Open MPI." >&2
fi

if command -v llvm-config-22 >/dev/null; then
    XDG_DATA_HOME=$(scripts/debian-llvm.sh)
    export XDG_DATA_HOME
fi
# Mesa complains on every start without it.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-${TMPDIR:-/tmp}}
