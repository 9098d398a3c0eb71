"""ParameterStore and its manager, in one process and without `init`."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import hvd
from hvd.train import LocalParameterServer, MirrorManager, ParameterStore
from tests.train import oracle
from tests.train.oracle import assert_identical, assert_same

CPUS = ["cpu:0", "cpu:1", "cpu:2"]


def served(model, manager=None, copy=False, optimizer=None, **options):
    store = ParameterStore(manager, copy)
    server = LocalParameterServer(optimizer or oracle.adam(model), **options)
    store.set_parameter_server(server, CPUS)
    return store


def mirrors(store, tensor):
    return [store.get_value(tensor, device, True) for device in CPUS]


def backward_on(store, model, device, batch):
    oracle.squared_error(lambda x: store.call(model, device, x), batch)[0].backward()


def test_without_a_server_the_original_serves_unless_a_copy_is_asked_for():
    weight = nn.Parameter(torch.ones(3))
    assert ParameterStore().get_value(weight, "cpu", True) is weight
    assert ParameterStore().get_value(None, "cpu", True) is None
    store = ParameterStore(copy=True)
    with torch.inference_mode():
        predicting = store.get_value(weight, "cpu", False)
    training = store.get_value(weight, torch.device("cpu:0"), True)
    assert predicting.data_ptr() == training.data_ptr() != weight.data_ptr()
    assert training.requires_grad
    assert not store.get_value(weight, "cpu", False).requires_grad
    assert not store.get_value(nn.Parameter(torch.ones(1), False), "cpu", True).requires_grad


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_the_local_server_equals_one_model_on_the_joined_batch(copy, op):
    model, alone = oracle.network(), oracle.network()
    for each in model, alone:
        each[0].bias.requires_grad_(False)
        each.unused = nn.Parameter(torch.ones(2))
    store, optimizer = served(model, copy=copy, op=op), oracle.adam(alone)

    def scaled_error(model, batch):
        loss, count = oracle.squared_error(model, batch)
        return loss * (len(CPUS) if op == hvd.Sum else 1), count

    for step in range(4):
        batches = [oracle.examples(4, step, slot) for slot in range(len(CPUS))]
        for device, batch in zip(CPUS, batches, strict=True):
            backward_on(store, model, device, batch)
        store.update_all_parameters()
        oracle.train_alone(alone, optimizer, [oracle.joined(batches)], scaled_error)
        assert_same(model.state_dict(), alone.state_dict())
        for param in model.parameters():
            values = mirrors(store, param)
            assert_identical(values, [param] * 3)
            assert all(value.grad is None for value in values)
            assert len({value.data_ptr() for value in [param, *values]}) == 3 + copy


def test_a_float32_master_keeps_steps_too_small_for_its_bfloat16_mirrors():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    manager = MirrorManager(dtype=torch.bfloat16)
    store = served(model, manager, optimizer=torch.optim.SGD(model.parameters(), lr=2**-12))
    for _ in range(32):
        for device in CPUS:
            store.call(model, device, torch.ones(1, dtype=torch.bfloat16)).backward()
        store.update_all_parameters()
        store.sync()
    assert_identical(model.weight, torch.tensor([[1 - 2**-7]]))
    assert_identical(mirrors(store, model.weight), [model.weight.bfloat16()] * 3)
    assert store.get_manager() is manager
    assert manager.nbytes == 3 * 2


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("writer", range(4))
def test_sync_spreads_a_write_from_wherever_it_was_made(copy, writer):
    model = oracle.network()
    store = served(model, copy=copy)
    holders = [model[0].weight, *mirrors(store, model[0].weight)]
    nn.init.constant_(holders[writer], 7)
    store.sync()
    assert all((holder == 7).all() for holder in holders)


def test_a_mirror_follows_its_parameter_and_can_overrule_it():
    model = oracle.network()
    store, weight = served(model), model[0].weight
    mirrors(store, weight)
    model.load_state_dict(oracle.network(seed=1).state_dict())
    assert_identical(mirrors(store, weight), [weight] * 3)
    weight.data.fill_(1)  # which no version counter sees
    store.refresh_mirrors()
    assert (mirrors(store, weight)[2] == 1).all()
    nn.init.constant_(mirrors(store, weight)[2], 2)
    nn.init.constant_(weight, 3)
    store.adopt_mirrors("cpu:2")
    assert all((value == 2).all() for value in mirrors(store, weight))


class Counting(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(5, dtype=torch.float64)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        self.calls = self.calls + 1
        return super().forward(inputs)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_sync_spreads_the_statistics_of_the_first_device(copy, steps):
    model, alone = Counting(), Counting()
    store = served(model, copy=copy)
    for step in range(steps):
        for slot, device in enumerate(CPUS):
            store.call(model, device, oracle.examples(4, step, slot)[0])
        alone(oracle.examples(4, step, 0)[0])
    store.sync()
    assert_identical(model.state_dict(), alone.state_dict())
    assert_identical(mirrors(store, model.running_var), [alone.running_var] * 3)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert store.get_manager().nbytes == size * (2 + copy)


def test_closing_the_manager_frees_the_mirrors_alone():
    model = oracle.network()
    with MirrorManager() as manager:
        store = served(model, manager)
        backward_on(store, model, "cpu:1", oracle.examples(2))
        held = store.get_value(model[0].weight, "cpu:1", True)
        dropped = StorageWeakRef(store.get_value(model[0].bias, "cpu:1", True).untyped_storage())
        assert manager.nbytes == sum(param.nbytes for param in model.parameters())
    assert (manager.nbytes, held.numel(), held.grad, dropped.expired()) == (0, 0, None, True)
    assert_identical(model.state_dict(), oracle.network().state_dict())
    with pytest.raises(RuntimeError, match="get_value: the manager is closed"):
        store.get_value(model[0].weight, "cpu:1", True)


def test_new_devices_keep_the_values_and_gradients_of_the_old():
    model = oracle.network()
    store, weight = served(model), model[0].weight
    mirror = nn.init.constant_(mirrors(store, weight)[2], 5)
    mirror.sum().backward()
    store.set_parameter_server(LocalParameterServer(oracle.adam(model)), ["cpu"])
    assert (weight == 5).all()
    assert (weight.grad == 1).all()
    assert store.get_manager().nbytes == 0


def test_bad_input():
    model, store = oracle.network(), ParameterStore()
    server = LocalParameterServer(oracle.adam(model))
    with pytest.raises(RuntimeError, match="there is no server"):
        store.update_all_parameters()
    with pytest.raises(ValueError, match="device cpu:1 is unknown to this store, which has cpu:0"):
        store.get_value(model[0].weight, "cpu:1", True)
    for devices, problem in [
        (["cpu", "gpu"], "device 'gpu' is unknown"),
        (["cuda:99"], "device 'cuda:99' is unknown"),
        ([None], "device None is unknown"),
        (["cpu", "cpu:0"], "lists cpu:0 twice"),
        ([], "Pass a list"),
        ("cpu", "Pass a list"),
    ]:
        with pytest.raises(ValueError, match=problem):
            store.set_parameter_server(server, devices)
    with pytest.raises(TypeError, match="server is a NoneType"):
        store.set_parameter_server(None, CPUS)
    with pytest.raises(ValueError, match=r"hvd\.Average or hvd\.Sum"):
        LocalParameterServer(oracle.adam(model), op=hvd.Max)
    with pytest.raises(ValueError, match=r"dtype is torch\.int8"):
        MirrorManager(dtype=torch.int8)
    assert store.get_value(model[0].weight, "cpu", True) is model[0].weight


@pytest.mark.parametrize("copy", [False, True])
def test_a_parameters_hook_sees_the_gradients_of_all_its_mirrors(copy):
    model, alone = oracle.network(), oracle.network()
    store, batches = served(model, copy=copy), [oracle.examples(2, seed) for seed in range(3)]
    for each in model, alone:
        each[0].weight.register_hook(torch.tril)  # as pruning masks it
    for device, batch in zip(CPUS, batches, strict=True):
        backward_on(store, model, device, batch)
        oracle.squared_error(alone, batch)[0].backward()
    model[2].requires_grad_(False)  # which in torch leaves the gradient
    store.collect_gradients()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])
    assert not model[2].weight.requires_grad


def test_a_computed_tensors_mirrors_pass_their_gradients_on():
    weight = nn.Parameter(torch.zeros(2))
    store, computed = served(nn.ParameterList([weight])), weight.exp()
    for _ in range(2):
        sum(mirrors(store, computed)[1:]).sum().backward()
        with torch.inference_mode():
            store.collect_gradients()
    assert weight.grad.tolist() == [4, 4]
    assert not weight.grad.is_inference()
