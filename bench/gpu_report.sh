#!/usr/bin/env bash
# Builds the package offline, runs the main benchmarks and tests on a GPU, and writes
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

# The GPU needs no fast C++, so one build of it will do.
if step build 20 env CMAKE_ARGS=-DRESRGAT_BUILDS=generic "$python" -m pip install --no-index \
    --no-build-isolation --no-deps --target "$work/site" "$work/source"; then
    # What matters most comes first, and goes without the baselines that are slow to compile.
    bench layer 35 layer -w molecules fb15k237 --no-compile
    bench pyg 47 pyg --no-compile
    # These files keep to a few widths, and so compile little. Each gets a process.
    mkdir "$work/steps/tests"
    printf 'test_%s.py\n' check compiled devices prepare golden >"$work/files"
    step tests 82 env -C "$work/run" OMP_NUM_THREADS=1 xargs -a "$work/files" -P "$(nproc)" -I{} \
        "$python" -m pytest -q tests/{} -k "triton or gpu" --junitxml="$work/steps/tests/{}.xml" || true
    bench compiled 97 layer -w molecules
fi
"$python" "$root/bench/gather_report.py" "$work/steps" "$folder/report.json"
