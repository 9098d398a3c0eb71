"""A 256 MiB allreduce of torch tensors by hvd, and by one of torch's own back ends.

mpiexec -n 2 python benchmarks/gpu_allreduce.py gloo

NCCL takes ranks that share a GPU only as tests/gpu/check.sh starts them, and is then slow.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import hvd


def milliseconds(sum_in_place, tensor):
    """The median of several calls, each up to the moment when the slowest rank has its result."""
    times = []
    for _ in range(8):
        tensor.fill_(1)[-1].item()
        hvd.barrier()
        start = time.perf_counter()
        sum_in_place(tensor)
        tensor[-1].item()
        times.append(hvd.allreduce(time.perf_counter() - start, op=hvd.Max))
        assert (tensor == hvd.size()).all()
    return 1000 * statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=["gloo", "nccl"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--mib", type=int, default=256)
    options = parser.parse_args()

    hvd.init()
    where = "the CPU"
    if options.device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
        where = f"{min(hvd.size(), torch.cuda.device_count())} x {torch.cuda.get_device_name()}"
    tensor = torch.empty(options.mib << 18, device=options.device)
    own = milliseconds(lambda x: hvd.allreduce_(x, op=hvd.Sum), tensor)

    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{hvd.broadcast_object(folder)}/store"
        dist.init_process_group(options.peer, store, rank=hvd.rank(), world_size=hvd.size())
        peer = milliseconds(dist.all_reduce, tensor)
        dist.destroy_process_group()
        hvd.barrier()
    if hvd.rank() == 0:
        setting = os.environ.get("HVD_GPU", "auto")
        print(f"{options.mib} MiB, {hvd.size()} ranks on {where}, HVD_GPU={setting}")
        print(f"hvd {own:.2f} ms, torch's {options.peer} {peer:.2f} ms, ratio {peer / own:.1f}")


if __name__ == "__main__":
    main()
