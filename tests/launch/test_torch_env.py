"""horovodrun --torch-env."""

import json
import re

PRINT = """
    import json, os
    print(json.dumps(dict(os.environ)))
    """


def environments(result):
    assert result.returncode == 0
    found = [json.loads(text) for text in re.findall(r"\{.*\}", result.stdout)]
    return sorted(found, key=lambda env: env["OMPI_COMM_WORLD_RANK"])


def test_each_rank_has_its_place_in_torchruns_variables(horovodrun, fake_ssh, either):
    fake_ssh()
    flags = "-np", 3, "-H", "127.0.0.2:2,127.0.0.3:1", "--torch-env"
    outer = {"RANK": "7", "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "none"}
    found = environments(horovodrun(*flags, script=PRINT, env=outer))
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK"
    places = ["".join(env[name] for name in names.split()) for env in found]
    assert places == ["0302020", "1312021", "2301122"]
    ((address, port),) = {(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in found}
    assert address == "127.0.0.2"
    assert int(port) > 1023
    for env in found:
        assert env["TORCHELASTIC_USE_AGENT_STORE"] == "False"
        assert "TORCHELASTIC_RUN_ID" not in env


def test_without_the_flag_no_rank_has_them(horovodrun, either):
    (env,) = environments(horovodrun("-np", 1, script=PRINT))
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} & env.keys()


def test_the_users_address_and_port_win(horovodrun):
    chosen = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}
    (env,) = environments(horovodrun("-np", 1, "--torch-env", script=PRINT, env=chosen))
    assert chosen.items() <= env.items()


def test_torch_distributed_starts_and_init_keeps_its_transport(horovodrun, either):
    source = """
        import torch, torch.distributed as dist, horovod.torch as hvd
        from torchmetrics.classification import BinaryAccuracy
        hvd.init()
        for backend in "gloo", "hvd":
            dist.init_process_group(backend)
            assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), 2)
            metric = BinaryAccuracy()
            metric.update(torch.ones(4), torch.full((4,), 1 - hvd.rank()))
            print(backend, metric.compute().item(), "mpi" if hvd.mpi_enabled() else "gloo")
            dist.destroy_process_group()
            hvd.barrier()  # or one might reach the store that rank 0 is about to close
        """
    result = horovodrun("-np", 2, "--torch-env", script=source, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0
    for backend in "gloo", "hvd":
        assert result.stdout.count(f"{backend} 0.5 {either[2:]}") == 2


def test_an_elastic_job_refuses_it(horovodrun):
    result = horovodrun("-np", 2, "--min-np", 1, "-H", "localhost:2", "--torch-env", "true")
    assert result.returncode == 1
    assert "--torch-env gives ranks fixed numbers" in result.stderr


def test_an_elastic_job_refuses_the_init_method_too(horovodrun):
    source = """
        import pytest, torch.distributed as dist
        with pytest.raises(RuntimeError, match="the ranks of an elastic job change"):
            dist.init_process_group("hvd", init_method="hvd://")
        """
    assert horovodrun("-np", 1, "--min-np", 1, "-H", "localhost:1", script=source).returncode == 0
