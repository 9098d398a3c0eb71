"""What check.sh asks of the machine. Nothing here uses hvd, so no failure here is hvd's."""

import platform
import sys
import tempfile


def versions():
    import torch

    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    import cupy

    # Each runs a kernel, which CuPy must first compile.
    assert torch.ones(2, device="cuda").sum().item() == cupy.ones(2).sum().item() == 2
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"{gpus}, torch {torch.__version__}, NCCL {nccl}, CuPy {cupy.__version__}")


def mpi():
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allreduce(1) == 2, "mpiexec is not from the MPI that mpi4py loads"
    if MPI.COMM_WORLD.rank == 0:
        print("two ranks on", *MPI.Get_library_version().splitlines()[0].strip("\0").split())


def two_gpus():
    import cupy  # which is quicker to import than torch

    sys.exit(cupy.cuda.runtime.getDeviceCount() < 2)


def nccl():
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.cuda.set_device(world.rank % torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{world.bcast(folder)}/store"
        dist.init_process_group("nccl", store, rank=world.rank, world_size=world.size)
        tensor = torch.ones(1 << 20, device="cuda")
        dist.all_reduce(tensor)
        assert (tensor == world.size).all()
        dist.destroy_process_group()
        world.barrier()
    if world.rank == 0:
        print("torch's own NCCL allreduce works on two ranks")


if __name__ == "__main__":
    {"versions": versions, "mpi": mpi, "two-gpus": two_gpus, "nccl": nccl}[sys.argv[1]]()
