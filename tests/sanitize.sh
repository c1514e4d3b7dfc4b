#!/bin/bash
# Runs the C++ kernels' tests under AddressSanitizer and UBSan, in a copy of the package.
# Needs Linux and GCC, with the project's environment active. Arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=$root/build/sanitize
isa=$(python -c "import torch; name = torch.backends.cpu.get_cpu_capability().lower()
print(name if name in ('avx2', 'avx512') else 'generic')")

cmake -S "$root/csrc" -B "$build" -GNinja -DRESRGAT_BUILDS="$isa" \
  -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
  -DCMAKE_CXX_FLAGS="-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build "$build"

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -rL "$root/resrgat_fast" "$root/tests" "$root/bench" "$copy"
rm -f "$copy"/resrgat_fast/cpu/*.so
cp "$build/_$isa".*.so "$copy/resrgat_fast/cpu"

cd "$copy"
# Python is not built with the sanitizer, so its runtime must load first, and libstdc++ beside it.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 python -m pytest -q --capture=sys -k "cpu or cpp" \
  tests/test_{values,inputs,refusals,softmax,dropout,graph,golden,hop_index,hop_propagate}.py \
  tests/test_{prepare,edited_parameters,aggregate,typed_product,edge_features,node_update,sgru}.py "$@"
