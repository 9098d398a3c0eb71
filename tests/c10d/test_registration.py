"""The entry point: it serves a program that asks for "hvd", and leaves any other alone."""

import json
import sys

OFF = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}


def test_a_program_that_does_not_ask_sees_no_difference(launch):
    source = """
        import json, sys, warnings
        warnings.simplefilter("always")
        import torch, torch.distributed as dist
        seen = []
        for backend in None, "gloo", "cpu:gloo":
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            seen += [dist.get_backend(), dist.get_backend_config(), dist.group.WORLD.name()]
            dist.destroy_process_group()
        tables = "backend_list default_device_backend_map backend_capability _plugins"
        seen += [list(getattr(dist.Backend, name)) for name in tables.split()]
        seen += [dist.Backend.default_device_backend_map]
        print(json.dumps([seen, sorted(sys.modules)]))
        """
    ours, plain = (launch(None, source, env={"GLOO_SOCKET_IFNAME": "lo"} | e) for e in ({}, OFF))
    (seen, modules), (plain_seen, plain_modules) = json.loads(ours.stdout), json.loads(plain.stdout)
    assert (seen, ours.stderr) == (plain_seen, plain.stderr)
    added = {name.partition(".")[0] for name in set(modules) - set(plain_modules)}
    assert added - sys.stdlib_module_names == {"_hvd_autoload"}


def test_the_name_works_in_each_form_with_no_import(launch):
    source = """
        import sys, torch, torch.distributed as dist
        assert dist.is_backend_available("hvd") and "hvd" not in sys.modules
        defaults = dict(dist.Backend.default_device_backend_map)
        for backend in "cpu:hvd", "hvd", "HVD":
            dist.init_process_group(backend, init_method="hvd://")
            print(dist.group.WORLD.name(), dist.get_rank(), dist.get_world_size())
            dist.barrier()
            dist.destroy_process_group()
        assert dist.Backend.default_device_backend_map == defaults
        """
    result = launch(None, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "hvd 0 1\n" * 3, "")


def test_one_import_serves_where_autoload_is_off(launch):
    source = """
        import torch.distributed as dist
        assert not dist.is_backend_available("hvd")
        import hvd.torch.distributed
        dist.init_process_group(dist.Backend.HVD, init_method="hvd://")
        print(dist.get_backend())
        """
    result = launch(None, source, env=OFF)
    assert (result.returncode, result.stdout) == (0, "hvd\n")


def test_an_old_torch_is_told_so_and_a_changed_one_still_imports(launch):
    source = """
        import torch, torch.distributed as dist, _hvd_autoload
        torch.__version__ = "2.6.0+cpu"
        assert not dist.is_backend_available("hvd")
        for how in dict(init_method="hvd://"), dict(store=dist.HashStore(), rank=0, world_size=1):
            try:
                dist.init_process_group("hvd", **how)
            except RuntimeError as error:
                print(error)
        del dist.register_rendezvous_handler
        _hvd_autoload.offer.cache_clear()
        _hvd_autoload.autoload()
        """
    result = launch(None, source)
    assert result.returncode == 0
    assert result.stdout.count("needs torch 2.7 or later, and this is 2.6.0+cpu. Upgrade") == 2
