# shellcheck shell=bash
# What .ci/wine and .ci/qemu share. Each defines `install` and `emulated_python`, and then calls `main`.

cd "$(dirname "$0")/.." || exit
work=$(realpath -m "${EMULATION:-.emulation}/$(basename "$0")")
mkdir -p "$work"
# Compiling Python's modules again in every process would take most of the time.
unset PYTHONDONTWRITEBYTECODE

# Installs those of Debian's packages that are missing. The two scripts may run at once, but apt cannot.
debian_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    flock /var/lib/apt sh -c 'apt-get update -qq && apt-get install -y -qq --no-install-recommends "$@"' sh "$@" >/dev/null
}

# Puts conda-forge's Python for a platform in $work/python.
python_for() {
    rm -rf "$work/python"
    micromamba create -q -y -r "$work/mamba" -p "$work/python" --no-pyc --platform "$1" -c conda-forge python=3.11
}

# Installs into a folder what netkiln and the node tests need. The other arguments are pip's, and name the platform.
python_packages() {
    local folder=$1 wanted
    mapfile -t wanted < <(python3 -c 'import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], *extras["images"], *extras["text"], sep="\n")')
    pip install -q --no-compile --target "$folder" --python-version 3.11 --only-binary=:all: "${@:2}" \
        "${wanted[@]}" filelock pytest
    # The checkout's code comes first on the path. This copy is there for its metadata.
    pip install -q --no-compile --target "$folder" --no-deps .
}

# Prints the folder of ONNX's node tests. This machine's own Python makes them, which is many times as quick.
node_tests() {
    local venv=${VENV:-.venv}
    [ -n "${PYTHON:-}" ] || make -s VENV="$venv" "$venv/has-test" >&2
    PYTHONPATH=src:tests "${PYTHON:-$venv/bin/python}" -c 'from support.onnx_cases import node_folder
print(node_folder())'
}

# Usage: main SHARDS ARGUMENTS. A full run takes so many of the node tests' 64 shards.
main() {
    local shards=$1 mode=${2:-full} pytest=(-m pytest -q -p no:cacheprovider) nodes=() number
    if [[ ! $mode =~ ^(short|full|python)$ ]]; then
        echo "usage: $0 [short | full | python ARGUMENTS]" >&2
        exit 2
    fi
    if [ ! -e "$work/ready" ]; then
        install
        touch "$work/ready"
    fi
    if [ "$mode" = python ]; then
        emulated_python "${@:3}"
        return
    fi

    NETKILN_NODE_TESTS=$(node_tests)
    export NETKILN_NODE_TESTS
    for ((number = 0; number < shards; number++)); do
        nodes+=("tests/onnx_format/test_conformance.py::test_node_tests_through_the_backend[$number]")
    done
    if [ "$mode" = short ]; then
        emulated_python "${pytest[@]}" tests/platforms "${nodes[0]}"
    else
        emulated_python "${pytest[@]}" -m "" tests/platforms "${nodes[@]}"
    fi
}
