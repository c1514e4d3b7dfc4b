#!/usr/bin/env bash
# Builds the package offline, runs the tests and the benchmarks on a GPU, and writes
# FOLDER/report.json, all within LIMIT seconds. A step that runs out of time keeps what it has.
#
#   [PYTHON=python3] [DEVICE=cuda] [LIMIT=480] bench/gpu_report.sh FOLDER [options of python -m bench]
#
# DEVICE=cpu rehearses it. It exits with 1 unless every step finished and passed.
set -euo pipefail

folder=$(realpath -m "${1:?usage: bench/gpu_report.sh FOLDER [options of python -m bench]}")
shift
python=$(realpath -s "$(command -v "${PYTHON:-python3}")")
limit=${LIMIT:-480}
device=${DEVICE:-cuda}
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$folder" "$work"/{source,run,steps}

# step NAME PERCENT COMMAND...: runs COMMAND until PERCENT of the limit has gone, at the latest.
step() {
    local name=$1 left=$((limit * $2 / 100 - SECONDS)) start=$SECONDS status=124
    shift 2
    touch "$work/steps/$name.log"
    if ((left > 0)); then
        # On an interrupt, pytest still writes its report.
        timeout --signal=INT --kill-after=5 "$left" "$@" >"$work/steps/$name.log" 2>&1 &&
            status=0 || status=$?
    fi
    echo "$name $status $((SECONDS - start))" >>"$work/steps/status"
    echo "$name: exit status $status after $((SECONDS - start)) s"
    return "$status"
}

# bench NAME PERCENT ARGUMENTS...
bench() {
    step "$1" "$2" env PYTHONPATH="$work/site:$work/run" "$python" -P -m bench "${@:3}" \
        --device "$device" --seconds 1 --out "$work/steps/$1" "${options[@]}" || true
}
options=("$@")

# Build from a copy, and run where the checkout, which has no extension, cannot be imported.
tar -C "$root" -c --exclude=./{'.*',build,data,runs,shared} \
    --exclude={'*.so','*.egg-info',__pycache__,CMakeCache.txt,CMakeFiles} . |
    tar -C "$work/source" -x
cp -r "$work/source/." "$work/run"
rm -r "$work"/run/{resrgat_fast,kernels}
export PATH="$(dirname "$python"):$PATH" PYTHONPATH="$work/site"

if step build 30 "$python" -m pip install --no-index --no-build-isolation --no-deps \
    --target "$work/site" "$work/source"; then
    # The GPU tests spend their time compiling, so each file gets a process. Status 5 means that
    # a file has none of them.
    mkdir "$work/steps/tests"
    find "$work/run/tests" -name 'test_*.py' ! -name test_triton_compile.py ! -name test_examples.py \
        -printf '%f\n' >"$work/files"
    step tests 60 env -C "$work/run" OMP_NUM_THREADS=1 xargs -a "$work/files" -P "$(nproc)" -I{} \
        sh -c '"$0" -m pytest -q "tests/$1" -k "triton or gpu" --junitxml="$2/$1.xml" || [ $? = 5 ]' \
        "$python" {} "$work/steps/tests" || true
    bench layer 78 layer
    bench ops 88 ops pyg
    # Compiling baselines takes most of the time, so the last suites go without.
    bench rest 96 wide softmax propagate star scaling --no-compile
fi
"$python" "$root/bench/gather_report.py" "$work/steps" "$folder/report.json"
