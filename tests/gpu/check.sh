#!/usr/bin/env bash
# `make gpu-check`: builds hvd under build/gpu-check, then tests, sanitises and times it on the GPU.
# It fetches nothing, and leaves Python's own packages as they are. docs/gpu.md says what it needs.
set -uo pipefail
shopt -s nullglob
self=$(realpath "$0")
cd "$(dirname "$self")/../.." || exit

python=${PYTHON:-python3}
deadline=${DEADLINE:-570}
out=$PWD/build/gpu-check
logs=${LOGS:-$out/logs}
prefix=$out/prefix
SKIPPED=77 TIMED_OUT=124

# Each step and its limit in seconds, the most telling first. The limits are for hangs, and add up
# to more than the deadline. `versions`, `mpi` and any `build` that a chosen step needs always run.
#   nccl-alone     torch's own NCCL on two ranks. If it fails, the other nccl- steps are skipped
#   torch ... rest the files of tests/gpu, on 1 to 4 ranks; the nccl- twins set HVD_GPU=nccl
#   kernels        their rate as a share of cudaMemcpy's, which must reach 90% from 16 MiB
#   bench          time against size, for each value of HVD_GPU
#   gloo           a 256 MiB allreduce beside torch's Gloo, where the aim is 10 times faster
#   nccl-peer      the same beside torch's NCCL
plan=(
  versions:60 mpi:30 nccl-alone:40 build:"$deadline"
  torch:60 nccl-torch:60 training:70 nccl-training:70 kernels:20 nccl-backend:70
  nccl-failures:60
  collectives:90 nccl-collectives:90 streams:30 nccl-streams:30 devices:45 nccl-devices:45
  bench:30 sanitizer:70 rest:45 nccl-rest:45 gloo:35 nccl-bench:40 nccl-peer:40
)

run_step() {
  case $1 in
    versions)
      nvidia-smi --query-gpu=name,driver_version,memory.total,compute_mode --format=csv
      nvcc --version | grep release
      "$python" -m tests.gpu.prerequisites versions ;;
    mpi)
      if [[ -n ${WHEELS:-} ]]; then install "$WHEELS"/*.whl && use_prefix || return; fi
      command -v mpiexec || {
        echo "no mpiexec: run 'pip download mpich -d FOLDER' and pass WHEELS=FOLDER"
        return 1
      }
      two_ranks -m tests.gpu.prerequisites mpi ;;
    nccl-alone) two_nccl_ranks -m tests.gpu.prerequisites nccl ;;
    build)
      CUDAARCHS=${CUDAARCHS:-native} HVD_CUDA=ON install --config-settings=build-dir="$out/cmake" \
        --config-settings='build.targets=all;gpu_kernels' . ;;
    kernels) "$out/cmake/csrc/cuda/gpu_kernels" ;;
    sanitizer) sanitize ;;
    bench) two_ranks -m hvd.bench --device cuda --gpu auto,no-ipc,off -b 4 -e 256M -f 16 -n 10 ;;
    nccl-bench) two_nccl_ranks -m hvd.bench --device cuda --gpu auto,nccl -b 4 -e 64M -f 16 -n 5 ;;
    gloo) GLOO_SOCKET_IFNAME=lo two_ranks benchmarks/gpu_allreduce.py gloo ;;
    nccl-peer) HVD_GPU=nccl two_nccl_ranks benchmarks/gpu_allreduce.py nccl ;;
    nccl-backend) run_tests gpu nccl ;;
    nccl-failures) run_tests gpu nccl_failures ;;
    nccl-*) run_tests "gpu and nccl" "${1#nccl-}" ;;
    *) run_tests "gpu and not nccl" "$1" ;;
  esac
}

install() {
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --ignore-installed \
    --no-warn-script-location --prefix "$prefix" "$@"
}

# Some distributions put a prefix's files one folder further down.
use_prefix() {
  for packages in "$prefix"/{,local/}lib*/python*/*-packages; do
    export PATH=${packages%/lib*}/bin:$PATH PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}
    export LD_LIBRARY_PATH=${packages%/lib*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  done
}

two_ranks() { mpiexec -n 2 "$python" "$@"; }

# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
two_nccl_ranks() {
  if "$python" -m tests.gpu.prerequisites two-gpus; then two_ranks "$@"; return; fi
  echo "The ranks share a GPU and NCCL uses sockets between them, so its timings mean nothing."
  NCCL_SOCKET_IFNAME=lo mpiexec -n 2 sh -c 'NCCL_HOSTID=rank-$$ exec "$@"' sh "$python" "$@"
}

# run_tests MARKERS NAME: those of tests/gpu/test_NAME.py, where "rest" is the files with no step.
run_tests() {
  local files=("tests/gpu/test_$2.py")
  if [[ $2 == rest ]]; then
    files=(tests/gpu)
    for name in nccl nccl_failures "${plan[@]%:*}"; do files+=("--ignore=tests/gpu/test_$name.py"); done
  fi
  REQUIRE_GPU=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -vs --tb=short --durations=3 \
    -m "$1" "${files[@]}"
  local status=$?
  return $((status == 5 ? SKIPPED : status)) # 5: no test has these markers
}

sanitize() {
  # CuPy probes the driver with calls that may fail. hvd checks the results of its own.
  local watch=(compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no)
  "${watch[@]}" "$python" -c 'import cupy; cupy.cuda.runtime.malloc(8)' || {
    echo "compute-sanitizer is absent, or refuses this device even without hvd"
    return $SKIPPED
  }
  mpiexec -n 2 "${watch[@]}" "$python" -m tests.gpu.sanitize
}

# attempt NAME LIMIT: sets `result` and `note`.
attempt() {
  local left=$((deadline - SECONDS)) log=$logs/steps/$1.log
  result="not reached" note=
  if [[ $1 == nccl-* && -n $nccl_is_broken ]]; then
    result=skipped note="torch's own NCCL fails here, which is no fault of hvd's"
    return
  fi
  if [[ -n $cannot_go_on ]] || ((left < 10)); then return; fi
  echo "== $1 (at $SECONDS s)"
  # Not through a pipe, which a process that is stuck in the driver would hold open.
  "$python" -m tests.gpu.limit $(($2 < left ? $2 : left)) "$self" --step "$1" &>"$log" </dev/null
  case $? in
    0) result=passed ;;
    "$SKIPPED") result=skipped ;;
    "$TIMED_OUT") (($2 <= left)) && result="timed out" || result="cut short" ;;
    *) result=failed ;;
  esac
  cat "$log"
  # The last line that is not the launcher's.
  note=$(grep -aEv '^(\W*$|Abort\(|\[mpiexec)' "$log" | sed -n '${s/^[=# ]*//; s/[= ]*$//; p}')
  if [[ $result != passed && $1 =~ ^(mpi|build)$ ]]; then cannot_go_on=1; fi
  if [[ $result =~ ^(failed|timed) && $1 == nccl-alone ]]; then nccl_is_broken=1; fi
}

main() {
  local table=() remaining=() status=0 cannot_go_on= nccl_is_broken=
  for entry in "${plan[@]}"; do
    local name=${entry%:*} start=$SECONDS
    [[ " ${chosen[*]} " == *" $name "* ]] || continue
    attempt "$name" "${entry#*:}"
    table+=("$(printf '%-17s %-11s %4d s  %.90s' "$name" "$result" $((SECONDS - start)) "$note")")
    [[ $result =~ ^(passed|skipped)$ ]] || status=1
    [[ $result =~ ^(not reached|cut short)$ ]] && remaining+=("$name")
  done
  printf '%s\n' "== summary after $SECONDS s; the logs are in $logs" "${table[@]}"
  ((${#remaining[@]})) && echo "To go on: make gpu-check STEPS='${remaining[*]}'"
  return $status
}

if [[ ${1:-} == --step ]]; then
  use_prefix
  run_step "$2"
  exit
fi

names=("${plan[@]%:*}")
read -ra chosen <<<"$(tr , ' ' <<<"${STEPS:-${names[*]}}") versions mpi"
for name in "${chosen[@]}"; do
  if [[ " ${names[*]} " != *" $name "* ]]; then
    echo "gpu-check: there is no step '$name'. STEPS takes: ${names[*]}" >&2
    exit 2
  fi
  [[ $name =~ ^(versions|mpi|nccl-alone)$ ]] || chosen+=(build)
done
if [[ ! $deadline =~ ^[1-9][0-9]*$ ]]; then
  echo "gpu-check: DEADLINE is '$deadline'. Pass a whole number of seconds." >&2
  exit 2
fi

unset HVD_GPU
export PYTHONUNBUFFERED=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} NCCL_DEBUG=${NCCL_DEBUG:-WARN}
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
rm -rf "$prefix"
mkdir -p "$logs/steps" || exit
main 2>&1 | tee "$logs/all.log"
