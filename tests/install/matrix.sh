#!/usr/bin/env bash
# Installs hvd as users do, each time in a clean venv outside the checkout, and runs it there.
# Usage: matrix.sh [CASE...], by default all. docs/install.md lists the cases and what they need.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

: "${PYTHON:=python3}" "${OLDEST_PYTHON:=python3.10}" "${RECENT_PYTHON:=python3.13}"
: "${CLANG:=clang++}"
OLDEST_TORCH=('torch==2.1.*' 'numpy==1.24.*')
CASES=(wheel sdist git_url no_mpi system_mpi openmpi mpich impi oldest_torch newest_torch
  oldest_c10d slurm_mpich slurm_openmpi)
export MPIEXEC_TIMEOUT=600

# Makes a venv with the interpreter $1, puts it first on PATH and installs the other arguments.
enter_venv() {
  "$1" -m venv venv
  PATH=$PWD/venv/bin:$PATH
  pip install --quiet --no-compile "${@:2}"
}

# Prints the path of the one wheel that the cases share: WHEEL, or else one built at first need.
the_wheel() {
  if [[ -z ${WHEEL:-} && ! -d $work/dist ]]; then
    "$PYTHON" -m pip wheel --quiet --no-deps --wheel-dir "$work/dist" "$root" >&2
  fi
  realpath "${WHEEL:-$(echo "$work"/dist/hvd-*.whl)}"
}

enter_venv_with_wheel() {
  local wheel
  wheel=$(the_wheel)
  enter_venv "$PYTHON" "$wheel" pytest "$@"
}

run_demo() {
  horovodrun --check-build
  mpiexec -n 2 python "$root/examples/pytorch_digits.py"
  mpiexec -n 2 hvd-bench all -b 4 -e 4M -f 32
}

run_tests() {
  horovodrun --check-build
  (cd "$root" && python -m pytest --quiet -p no:cacheprovider "$@")
}

run_collective_tests() {
  run_tests tests/collectives/test_{collectives,direct}.py tests/runtime/test_engine.py
}

run_torch_tests() {
  python -c 'import numpy, torch; print("torch", torch.__version__, "numpy", numpy.__version__)'
  run_tests tests/collectives/test_{arithmetic,arrays,collectives,submit}.py \
    tests/torch/test_{collective_gradients,optimizer,sparse_and_join}.py
}

wheel() {
  local wheel
  wheel=$(the_wheel)
  enter_venv "$PYTHON" --constraint "$root/constraints.txt" "${wheel}[mpich,torch]" scikit-learn mypy
  run_demo
  for command in horovodrun hvdrun hvd-bench; do "$command" --help | grep -i "^usage: "; done
  # An import without type information, or a result of type Any, is an error here.
  mypy --strict -c '
import horovod, hvd._core
def ranks() -> int: return hvd.size()
def paths() -> list[str]: return hvd._core.vector_paths()'
}

sdist() {
  "$PYTHON" -m venv builder
  builder/bin/pip install --quiet build
  builder/bin/python -m build --sdist --outdir . "$root"
  CXX=$CLANG HVD_CUDA=OFF enter_venv "$OLDEST_PYTHON" "$(echo hvd-*.tar.gz)[mpich,torch]" \
    scikit-learn pytest "${OLDEST_TORCH[@]}"
  run_demo
  run_collective_tests
}

git_url() {
  # With no nvcc to be found, the build has to leave the CUDA module out by itself.
  CUDACXX=/absent/nvcc enter_venv "$RECENT_PYTHON" "hvd[mpich,torch] @ git+file://$root" \
    scikit-learn pytest
  run_demo
  run_collective_tests
}

no_mpi() {
  enter_venv_with_wheel
  export MPI4PY_LIBMPI=/absent/libmpi.so PYTHONPATH=$root
  local check='
import sys, hvd
from tests.harness import cases
hvd.init()
assert hvd.size() == int(sys.argv[1])
cases.check_many(seed=0, batches=100)'
  python -c "$check" 1
  timeout "$MPIEXEC_TIMEOUT" horovodrun -np 3 python -c "$check" 3
  horovodrun --check-build | grep -A1 '^To mend' | grep nothing
}

system_mpi() { enter_venv_with_wheel; run_collective_tests; }
openmpi() { enter_venv_with_wheel openmpi; run_collective_tests; }
mpich() { enter_venv_with_wheel mpich; run_collective_tests; }
impi() { enter_venv_with_wheel impi-rt; run_collective_tests; }
oldest_torch() { enter_venv_with_wheel mpich "${OLDEST_TORCH[@]}" safetensors tqdm; run_torch_tests; }
newest_torch() { enter_venv_with_wheel mpich torch safetensors tqdm; run_torch_tests; }

oldest_c10d() {
  enter_venv_with_wheel mpich 'torch==2.7.*'
  run_tests tests/c10d/test_{registration,start}.py
}

run_under_slurm() {
  (cd "$root" && tests/install/slurm.sh python -m pytest --quiet -p no:cacheprovider \
    tests/install/slurm_jobs.py)
}

slurm_mpich() { enter_venv_with_wheel mpich; run_under_slurm; }
slurm_openmpi() { enter_venv_with_wheel openmpi; run_under_slurm; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
failed=()
for name in "${@:-${CASES[@]}}"; do
  [[ " ${CASES[*]} " == *" $name "* ]] || { echo "No case $name. Choose from: ${CASES[*]}"; exit 2; }
  echo "=== $name"
  mkdir "$work/$name"
  # In the background, because a subshell whose status is tested would ignore `set -e`.
  (cd "$work/$name" && "$name") &
  wait $! || failed+=("$name")
  rm -rf "${work:?}/$name"
done
echo "=== Failed: ${failed[*]:-none}"
((${#failed[@]} == 0))
