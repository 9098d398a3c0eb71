#!/usr/bin/env bash
# `make gpu-check`: builds hvd under build/gpu-check, then tests, sanitises and times it on the GPU.
# It fetches nothing, and leaves Python's own packages as they are. docs/gpu.md says what it needs.
set -uo pipefail
cd "$(dirname "$0")/../.."

python=${PYTHON:-python3}
out=$PWD/build/gpu-check
prefix=$out/prefix
failed=()

install() {
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --ignore-installed \
    --no-warn-script-location --prefix "$prefix" "$@"
}

# step SECONDS TITLE COMMAND...: a failure is noted, and the other steps still run.
step() {
  echo "== $2 (at $SECONDS s)"
  timeout --signal INT --kill-after 10 "$1" "${@:3}" || failed+=("$2")
}

rm -rf "$prefix"
echo "== build"
CUDAARCHS=${CUDAARCHS:-native} HVD_CUDA=ON install --config-settings=build-dir="$out/cmake" . || exit
if [[ -n ${WHEELS:-} ]]; then install "$WHEELS"/*.whl || exit; fi
# Some distributions put a prefix's files one folder further down.
[[ -d $prefix/local ]] && prefix=$prefix/local
packages=("$prefix"/lib*/python*/*-packages)
export PATH=$prefix/bin:$PATH
export LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=${packages[0]}:$PWD${PYTHONPATH:+:$PYTHONPATH}
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
if ! command -v mpiexec >/dev/null; then
  echo "There is no mpiexec. Run 'pip download mpich -d FOLDER' elsewhere, and pass WHEELS=FOLDER."
  exit 1
fi

# The limits add up to under 8 minutes with the build.
step 190 tests env REQUIRE_GPU=1 "$python" -m pytest -m gpu -q tests/gpu
step 15 example mpiexec -n 2 "$python" examples/cupy_regression.py
# CuPy probes the driver with calls that may fail. hvd checks the results of its own.
step 60 compute-sanitizer mpiexec -n 2 compute-sanitizer --tool memcheck --error-exitcode 1 \
  --report-api-errors no "$python" -m tests.gpu.sanitize
step 25 "kernel speed" bash -c 'cmake --build "$0" -t gpu_kernels && "$0/csrc/cuda/gpu_kernels"' \
  "$out/cmake"
step 30 hvd-bench mpiexec -n 2 "$python" -m hvd.bench --device cuda -b 4 -e 256M -f 16 -n 10
step 35 Gloo mpiexec -n 2 "$python" benchmarks/gpu_allreduce.py gloo
echo "== NCCL (at $SECONDS s)"
timeout --kill-after 5 25 mpiexec -n 2 "$python" benchmarks/gpu_allreduce.py nccl >"$out/nccl.log" 2>&1 &&
  grep ratio "$out/nccl.log" || echo "NCCL does not run in this layout; see $out/nccl.log"

echo "== done in $SECONDS s${failed[*]:+; FAILED: ${failed[*]}}"
[[ ${#failed[@]} == 0 ]]
