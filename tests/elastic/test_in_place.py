"""Recovery in the surviving processes, and the restart that stands in where that cannot be."""

from pathlib import Path

import pytest

from tests.elastic.resizing import of_kind, run_job

RESTART = "every rank starts its script again"


def starts(events):
    return [(e["step"], e["size"]) for e in of_kind(events, "start", rank=0)]


def test_torch_training_equals_that_of_one_process(horovodrun, monkeypatch):
    events, errors = run_job(horovodrun, 1, "torch_in_place.py")
    assert RESTART not in errors
    assert starts(events) == [(0, 1), (1, 3), (4, 2), (7, 3), (8, 2)]
    assert len({event["pid"] for event in events}) == 4
    assert len(of_kind(events, "reset")) == 3 + 2 + 3 + 2

    monkeypatch.syspath_prepend(Path(__file__).parent)
    from torch_in_place import STEPS, Training

    alone = Training(0, is_distributed=False)
    for number in range(STEPS):
        alone.step(number)
    first, second = (event["results"] for event in of_kind(events, "end"))
    assert first == second == pytest.approx(alone.results(), rel=1e-9)


def test_process_sets_keep_their_ids_and_those_of_their_ranks_that_exist(horovodrun):
    script = """
        import hvd, resizing
        from events import log

        ends = hvd.ProcessSet([0, 2])
        hvd.init(process_sets=[ends])
        last, pair = hvd.add_process_set([2]), hvd.add_process_set([0, 1])

        @hvd.elastic.run
        def train(state):
            hvd.init(process_sets=[ends])
            sets = [ends, last, pair, hvd.add_process_set([1, 2])]
            found = [s.included() and hvd.allgather_object(hvd.rank(), process_set=s) for s in sets]
            log("sets", ids=[s.process_set_id for s in sets], found=found)
            hvd.barrier()
            resizing.die_once("killed", 0)
            hvd.barrier()
            resizing.resize(state, 3)

        state = hvd.elastic.ObjectState()
        state.register_reset_callbacks([lambda: hvd.add_process_set(last)])
        train(state)
    """
    events, errors = run_job(horovodrun, 3, script=script)
    assert RESTART not in errors
    assert len({event["pid"] for event in events}) == 4
    assert all(event["ids"] == [1, 2, 3, 4] for event in events)
    whole = [
        [[0, 2], False, [0, 1], False],
        [False, False, [0, 1], [1, 2]],
        [[0, 2], [2], False, [1, 2]],
    ]
    shrunk = [[[0], False, [0, 1], False], [False, False, [0, 1], [1]]]
    for rank in range(3):
        found = [event["found"] for event in of_kind(events, "sets", rank=rank)]
        assert found == [whole[rank], *shrunk[rank : rank + 1], whole[rank]]


GROWING = """
    import hvd, resizing
    from events import log

    @hvd.elastic.run
    def train(state):
        log("start", step=state.step)
        if state.step == 0:
            state.step += 1
            state.commit()
            resizing.die_once("killed", 2)
            hvd.barrier()
        resizing.resize(state, 3)

    hvd.init()
    {}
    train(hvd.elastic.ObjectState(step=0))
"""


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("hvd.broadcast_object(1)", "makes a collective call before elastic.run"),
        ("hvd.elastic.run(bool)(hvd.elastic.ObjectState())", "come to another call of elastic.run"),
        ("hvd.add_process_set([resizing.os.path.exists('killed') + 0])", "set [1], which is new"),
    ],
    ids=["collective", "phase", "set"],
)
def test_a_newcomer_that_cannot_join_has_all_restart(horovodrun, before, reason):
    events, errors = run_job(horovodrun, 3, script=GROWING.format(before))
    assert (errors.count(RESTART), errors.count(reason)) == (1, 1)
    assert starts(events) == [(0, 3), (1, 2), (1, 3)]
    first, shrunk, grown = (
        {e["pid"] for e in part} for part in (events[:3], events[3:5], events[5:])
    )
    assert shrunk < first
    assert not grown & first


def test_no_gradient_of_an_undone_step_reaches_the_next(horovodrun):
    script = """
        import resizing, torch
        import horovod.torch as hvd
        from events import log
        from hvd.train import AllreduceParameterServer, ParameterStore

        hvd.init()
        model, buffer = torch.nn.Linear(1, 1), torch.zeros(2)
        model.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)})
        optimizer, store = torch.optim.SGD(model.parameters(), 1), ParameterStore(copy=True)
        store.set_parameter_server(AllreduceParameterServer(optimizer), ["cpu:0"])
        packed = torch.nn.Parameter(torch.zeros(2))
        packed.grad = buffer[:]
        wrapped = hvd.DistributedOptimizer(torch.optim.SGD([packed], 1))

        @hvd.elastic.run
        def train(state):
            one = torch.ones(1)
            (model(one) + store.call(model, "cpu:0", one) + packed.sum()).backward()
            resizing.die_once("killed", 1)
            store.update_all_parameters()
            wrapped.step()
            log("end", values=[model.bias.item(), *packed.tolist(), *buffer.tolist()])

        train(hvd.elastic.TorchState(model, optimizer, wrapped=wrapped))
    """
    events, _ = run_job(horovodrun, 2, script=script)
    assert [event["values"] for event in events] == [[-2, -1, -1, 1, 1]]


def test_a_split_layout_is_built_again(horovodrun):
    script = """
        import resizing, torch
        import horovod.torch as hvd
        from events import log
        from hvd import parallel

        hvd.init()
        model = torch.nn.Sequential(torch.nn.Linear(1, 2, False))
        torch.nn.init.zeros_(model[0].weight)
        parallel.parallelize(model, {"0": parallel.ColumnSplit()})

        @hvd.elastic.run
        def train(state):
            model[0].weight.data += 1 + hvd.rank()
            state.commit()
            resizing.die_once("killed", 1)
            log("end", weights=parallel.full_state_dict(model)["0.weight"].tolist())

        train(hvd.elastic.TorchState(model))
    """
    events, errors = run_job(horovodrun, 2, script=script)
    assert errors.count("is split for the old ranks") == 1
    assert [event["weights"] for event in events] == [[[2], [3]]]


def test_replicas_do_not_part_over_a_schedule_that_no_commit_holds(horovodrun):
    script = """
        import itertools, resizing, torch
        import horovod.torch as hvd
        from events import log

        hvd.init()
        model, rates = torch.nn.Linear(1, 1), itertools.count(1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))

        @hvd.elastic.run
        def train(state):
            optimizer.param_groups[0]["lr"] = next(rates)
            state.commit()
            resizing.resize(state, 2)
            log("end", rate=optimizer.param_groups[0]["lr"])

        train(hvd.elastic.TorchState(model, optimizer))
    """
    events, errors = run_job(horovodrun, 1, script=script)
    assert errors.count("the learning rates are [2.0] on rank 0 and [1.0] on rank 1") == 1
    assert [event["rate"] for event in events] == [1, 1]


@pytest.mark.parametrize("ending", ["state.commit()", "pass"])
def test_replicas_do_not_part_over_an_optimizer_that_no_commit_holds(horovodrun, ending):
    script = f"""
        import torch, horovod.torch as hvd
        from events import log
        from resizing import resize
        hvd.init()
        model = torch.nn.Linear(1, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1, momentum=0.5))

        @hvd.elastic.run
        def train(state):
            while state.step < 2:
                resize(state, state.step + 1)
                optimizer.zero_grad(), model(torch.ones(1)).sum().backward(), optimizer.step()
                state.step += 1
            {ending}

        train(hvd.elastic.TorchState(model, step=0))
        log("end", weight=model.weight.item())
        """
    events, errors = run_job(horovodrun, 1, script=script)
    first, second = of_kind(events, "end")
    assert first["weight"] == second["weight"]
    assert errors.count("since the weights' checksums are") == 1


def test_a_distributed_sampler_follows_its_process(horovodrun):
    script = """
        import torch, horovod.torch as hvd
        from events import log
        from resizing import die_once
        hvd.init()
        sampler = torch.utils.data.DistributedSampler(range(6), hvd.size(), hvd.rank(), False)

        @hvd.elastic.run
        def train(state):
            die_once("died", 0)
            hvd.barrier()
            log("read", indices=list(sampler))

        train(hvd.elastic.TorchState())
        """
    events, errors = run_job(horovodrun, 2, script=script)
    assert [each["indices"] for each in of_kind(events, "read")] == [list(range(6))]
    assert "starts its script again" not in errors


def test_a_process_that_leaves_its_optimizers_set_has_all_restart(horovodrun):
    script = """
        import torch, horovod.torch as hvd
        from events import log
        from resizing import die_once
        hvd.init()
        sets = [hvd.add_process_set([rank]) for rank in range(hvd.size() if hvd.size() > 1 else 0)]
        own = sets[hvd.rank()] if sets else hvd.global_process_set
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        optimizer = hvd.DistributedOptimizer(optimizer, process_set=own)

        @hvd.elastic.run
        def train(state):
            die_once("died", 0)
            hvd.barrier()
            log("end", is_member=own.included())

        train(hvd.elastic.TorchState(model, optimizer))
        """
    events, errors = run_job(horovodrun, 2, script=script)
    assert [each["is_member"] for each in of_kind(events, "end")] == [True]
    assert "has entered or left the process set of 'optimizer'" in errors


def test_a_bug_on_the_only_host_ends_a_job_that_has_too_few_ranks_left(horovodrun):
    script = """
        import hvd
        hvd.init()
        hvd.elastic.run(lambda _: 1 / hvd.rank() and hvd.barrier())(hvd.elastic.ObjectState())
        """
    result = horovodrun("-np", 2, "--host-discovery-script", "echo localhost:2", script=script)
    assert result.returncode == 1
    assert "the job failed on every host" in result.stderr


def test_a_loss_in_a_later_phase_or_in_a_recovery_undoes_no_more_than_it_must(horovodrun):
    script = """
        import hvd, resizing
        from events import log
        from hvd.elastic import run_fn

        def second(state):
            log("start", step=state.step)
            hvd.barrier()
            resizing.die_once("first", 0)
            hvd.barrier()

        def reset():
            log("reset")
            hvd.shutdown()
            hvd.init()

        hvd.init()
        state = hvd.elastic.ObjectState(step=0)
        hvd.elastic.run(lambda state: (setattr(state, "step", 7), state.save()))(state)
        state.register_reset_callbacks([lambda: resizing.die_once("second", 0)])
        run_fn(second, reset)(state)
    """
    events, _ = run_job(horovodrun, 3, script=script)
    assert starts(events) == [(7, 3), (7, 1)]
    assert len({event["pid"] for event in events}) == 3
    assert len(of_kind(events, "reset")) == 2 + 1


def test_an_error_that_keeps_coming_back_ends_the_job(horovodrun):
    script = """
        import hvd, numpy
        hvd.init()
        train = hvd.elastic.run(lambda _: hvd.allreduce(numpy.ones(hvd.rank() + 1)))
        train(hvd.elastic.ObjectState())
    """
    result = horovodrun("-np", 2, "--min-np", 2, script=script)
    assert result.returncode != 0
    assert "going back to the last commit, after: " in result.stderr
    assert "without a commit" in result.stderr


def test_fifty_recoveries_leak_nothing(horovodrun):
    script = """
        import gc, os, torch
        import horovod.torch as hvd
        from events import log

        hvd.init()
        own, model = hvd.add_process_set([0]), torch.nn.Linear(512, 512)
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), shard_state=True)

        def note():
            gc.collect()
            maps = open("/proc/self/maps").read().splitlines()
            log(
                "held",
                counts=[
                    *(len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")),
                    sum(line.split()[1].endswith("s") for line in maps),
                ],
                objects=len(gc.get_objects()),
                pages=int(open("/proc/self/statm").read().split()[1]),
            )

        @hvd.elastic.run
        def train(state):
            for is_last in (False, False, True):
                optimizer.zero_grad()
                model(torch.ones(512)).sum().backward()
                if is_last and state.count in (5, 55):
                    optimizer.synchronize()
                    note()
                if is_last and state.count < 55:
                    state.count += 1
                    state.commit()
                    optimizer.zero_grad()
                    model(torch.ones(512)).sum().backward()
                    if hvd.rank() == state.count % 2:  # while its gradients are in flight
                        raise hvd.HorovodInternalError("a fault")
                optimizer.step()

        train(hvd.elastic.TorchState(model, optimizer, count=0))
    """
    # So that the allocator gives back each tensor, and keeps none for later.
    events, _ = run_job(horovodrun, 2, script=script, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    for rank in range(2):
        before, after = of_kind(events, "held", rank=rank)
        assert (after["pid"], after["counts"]) == (before["pid"], before["counts"])
        assert after["objects"] - before["objects"] < 50
        assert after["pages"] - before["pages"] < 50 * 32  # one gradient has 256
