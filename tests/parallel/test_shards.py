"""A shard is known as one wherever it is saved, copied, loaded, filled, clipped or stepped."""

import copy
import io
import math
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import horovod.torch as hvd
from hvd import parallel
from hvd.exceptions import RankError
from hvd.parallel import ColumnSplit, RowSplit, parallelize
from tests.parallel.support import assert_same_weights, close, randn

PLAN = {"0": ColumnSplit(gather_out=False), "2": RowSplit(input_is_parallel=True)}


def network(hidden=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 4)).double()


def both(hidden=6, k=None):
    return parallelize(network(hidden), PLAN, k), network(hidden)


def backward(model):
    model.zero_grad()
    model(randn(5, 4)).square().sum().backward()


def through_a_file(value, root=None):
    torch.save(value, file := io.BytesIO())
    data = file.getvalue() if root is None else hvd.broadcast_object(file.getvalue(), root)
    return torch.load(io.BytesIO(data), weights_only=True)


def test_copies_of_a_shard_load_only_on_their_own_rank(on_ranks):
    def run():
        model, plain = both()
        for make in [
            lambda: dict(model.state_dict()),
            lambda: {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()},
            lambda: {k: v.detach().clone() for k, v in model.named_parameters()},
            lambda: {k: v.data.cpu() for k, v in model.named_parameters()},
            lambda: copy.deepcopy(dict(model.named_parameters())),
        ]:
            others = [through_a_file(make(), root) for root in (0, 1)][1 - hvd.rank()]
            with pytest.raises(ValueError, match=f"0.weight is shard {1 - hvd.rank()} of 2"):
                model.load_state_dict(others)
            with pytest.raises(ValueError, match=r"0.weight is only shard .*full_state_dict"):
                safetensors.torch.save(make())
            state = make()
            hvd.broadcast_parameters(state, 0)
            model.load_state_dict(through_a_file(state))
            assert_same_weights(model, plain)
        saved = safetensors.torch.save(parallel.full_state_dict(model))
        close(safetensors.torch.load(saved), dict(plain.state_dict()))

    on_ranks(2, run)


def test_a_load_that_leaves_the_group_without_a_shard_is_refused_at_its_next_use(on_ranks):
    def run():
        (model, plain), x = both(), randn(5, 4)
        arrays = {name: value.numpy().copy() for name, value in model.state_dict().items()}
        own = {name: torch.from_numpy(array) for name, array in arrays.items()}
        for message, load in [
            (r"only \[0\] loaded", lambda: hvd.rank() or model.load_state_dict(own)),
            ("copies of one rank's", lambda: model.load_state_dict(hvd.broadcast_object(own))),
        ]:
            load()
            hvd.broadcast_parameters(model.state_dict(), 0)
            with pytest.raises(ValueError, match=message):
                model(x)
            with pytest.raises(ValueError, match=message):
                parallel.full_state_dict(model)
            model.load_state_dict(own)
            close(model(x), plain(x))

    on_ranks(2, run)


@pytest.mark.parametrize("wrap", [hvd.DistributedOptimizer, lambda optimizer: optimizer])
def test_an_optimizers_state_loads_only_on_its_own_rank(on_ranks, wrap):
    def step(model, optimizer):
        backward(model)
        optimizer.step()

    def run():
        model, plain = both()
        first, second = (wrap(torch.optim.Adam(model.parameters(), 0.1)) for _ in range(2))
        alone = torch.optim.Adam(plain.parameters(), 0.1)
        step(model, first)
        states = [through_a_file(first.state_dict(), root) for root in (0, 1)]
        for optimizer in second, pickle.loads(pickle.dumps((model, second)))[1]:
            with pytest.raises(ValueError, match="exp_avg of parameter 0 is shard"):
                optimizer.load_state_dict(states[1 - hvd.rank()])
            assert not optimizer.state
        second.load_state_dict(states[hvd.rank()])
        step(model, second)
        for _ in range(2):
            step(plain, alone)
        assert_same_weights(model, plain)

    on_ranks(2, run)


def test_only_elementwise_optimizers_step_on_shards(on_ranks):
    class Renamed(torch.optim.SGD):
        pass

    class Unknown(torch.optim.SGD):
        def step(self):
            return super().step()

    def run():
        model, plain = both()
        backward(model)
        for kind in torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS, Unknown:
            with pytest.raises(NotImplementedError, match=f"{kind.__name__} is not known"):
                kind([model[0].weight], 0.1).step()
        assert_same_weights(model, plain)
        for each in model, plain:
            backward(each)
            vouched = Unknown(each.parameters(), 0.1)
            vouched.elementwise = True
            whole = torch.optim.Adafactor([each[2].bias])
            for optimizer in vouched, Renamed(each.parameters(), 0.1), whole:
                optimizer.step()
        assert_same_weights(model, plain)

        early = torch.optim.SGD(plain.parameters(), 0.1)
        backward(parallelize(plain, PLAN))
        with pytest.raises(ValueError, match=r"holds 0\.weight as it was before parallelize"):
            early.step()

        kept = network()
        parallelize(nn.Sequential(*kept), PLAN)
        backward(kept)
        torch.optim.SGD(kept.parameters(), 0.1).step()

    on_ranks(2, run)


def test_a_parameter_can_be_made_of_a_shard(on_ranks):
    def run():
        model, plain = both()
        for make in lambda weight: weight, lambda weight: weight.detach().clone():
            weight = nn.Parameter(make(model[0].weight), requires_grad=False)
            assert parallel.placement_of(weight) == model[0].placement
            assert not weight.requires_grad
            model[0].weight = weight
            assert_same_weights(model, plain)
        assert type(nn.Parameter(torch.ones(1))) is type(nn.Parameter()) is nn.Parameter

    on_ranks(2, run)


def test_an_overflow_in_one_shard_skips_a_plain_optimizers_step_on_all(on_ranks):
    def run():
        model, plain = (each.float() for each in both())
        scaler = torch.amp.GradScaler("cpu", 8.0)
        scaler.scale(model(torch.ones(4)).sum()).backward()
        model[0].weight.grad /= hvd.rank()
        scaler.step(torch.optim.SGD(model.parameters(), 1))
        scaler.update()
        assert_same_weights(model, plain)
        return scaler.get_scale()

    assert on_ranks(2, run) == [4, 4]


@pytest.mark.parametrize("is_wrapper", [False, True])
def test_a_pickle_of_sliced_state_is_known_as_its_ranks(on_ranks, is_wrapper):
    def step(model, optimizer):
        backward(model)
        optimizer.step()

    def run():
        model, plain = network(), network()
        inner, alone = (torch.optim.Adam(each.parameters(), 0.1) for each in (model, plain))
        wrapper = hvd.DistributedOptimizer(inner, shard_state=True)
        step(model, wrapper)
        saved = pickle.dumps((model, wrapper if is_wrapper else inner))
        (model, own), (other, first) = map(pickle.loads, (saved, hvd.broadcast_object(saved)))
        with pytest.raises(RuntimeError, match="holds only its slice"):
            own.state_dict()
        with pytest.raises((ValueError, RankError), match="a copy of rank 0's optimizer"):
            step(other, first if is_wrapper else hvd.DistributedOptimizer(first))
        step(model, own if is_wrapper else hvd.DistributedOptimizer(own))
        for _ in range(2):
            step(plain, alone)
        close(model.state_dict(), plain.state_dict())

    on_ranks(2, run)


@pytest.mark.parametrize(("size", "k"), [(3, 3), (4, 2)])
def test_a_programs_own_initialisation_gives_the_plain_models_weights(on_ranks, size, k):
    def run():
        for fill in [
            nn.init.normal_,
            nn.init.kaiming_uniform_,
            nn.init.xavier_normal_,
            nn.init.trunc_normal_,
            lambda weight: nn.init.orthogonal_(weight, gain=2),
            lambda weight: nn.init.eye_(weight),
            lambda weight: nn.init.sparse_(weight, 0.5),
            lambda weight: weight.data.normal_(std=0.02),
        ]:
            with torch.device("meta"):
                models = both(7, k)
            for model in models:
                model.to_empty(device="cpu")
                torch.manual_seed(1)
                for module in model.modules():
                    if isinstance(module, nn.Linear):
                        fill(module.weight)
                        nn.init.uniform_(module.bias)
            assert_same_weights(*models)

    on_ranks(size, run)


@pytest.mark.parametrize(("size", "k"), [(3, 3), (4, 2)])
def test_torchs_own_norms_are_the_plain_models(on_ranks, size, k):
    def measured(model, order):
        from tests.parallel.support import clip_grad_norm_, get_total_norm

        backward(model)
        grads = [param.grad for param in model.parameters()]
        return [
            get_total_norm(model.parameters(), order),
            get_total_norm(grads, order),
            nn.utils.get_total_norm([grad.detach() for grad in grads], order),
            clip_grad_norm_(model.parameters(), 0.1, order),
            nn.utils.clip_grad_norm_(model[0].weight, 0.01, norm_type=order, foreach=False),
        ]

    def run():
        model, plain = both(7, k)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
        for order in 2, 1, math.inf:
            close(measured(model, order), measured(plain, order))
            optimizer.step()
            torch.optim.SGD(plain.parameters(), 1).step()
        assert_same_weights(model, plain)

    on_ranks(size, run)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.arange(4.0), persistent=False)
        self.register_buffer("order", torch.arange(4).flip(0), persistent=False)

    def forward(self, x):
        return (x * self.angles)[:, self.order]


def test_what_to_empty_leaves_unfilled_is_refused(on_ranks):
    def run():
        plain, x = network().append(Rotary()), randn(5, 4)
        with torch.device("meta"):
            model = parallelize(network().append(Rotary()), PLAN)
        model = copy.deepcopy(model).double().to_empty(device="cpu")
        with pytest.raises(ValueError, match=r"nothing has filled the shards of ranks \[0, 1\]"):
            model(x)
        parallel.load_full_state_dict(model, plain.state_dict())
        for name, buffer in plain.named_buffers():
            with pytest.raises(ValueError, match=f"nothing has filled the buffer {name}"):
                model(x)
            model.get_buffer(name).data.copy_(buffer)
        close(model(x), plain(x))

        kept = parallelize(network().to("meta").append(Rotary()), PLAN).to_empty(device="cpu")
        parallel.load_full_state_dict(kept, plain.state_dict())
        close(kept(x), plain(x))

    on_ranks(2, run)


def test_what_would_rewrite_a_whole_weight_is_refused_a_split_layer(on_ranks):
    def run():
        model, _ = both()
        for rewrite in nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm:
            with pytest.raises(ValueError, match="weight of this RowParallelLinear is a shard"):
                rewrite(model[2])
            rewrite(network()[2])

    on_ranks(2, run)


def test_save_pretrained_takes_the_full_state_and_spares_an_earlier_save(on_ranks, tmp_path):
    def run():
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
        plain = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
        model = parallelize(copy.deepcopy(plain), {"lm_head": ColumnSplit()})
        model.init_weights()  # which passes over what it has initialised before
        state = parallel.full_state_dict(model)
        if hvd.rank() == 0:
            model.save_pretrained(tmp_path, state_dict=state, max_shard_size=1000)
            with pytest.raises(ValueError, match=r"lm_head\.weight is only shard 0 of 2"):
                model.save_pretrained(tmp_path, state_dict=model.state_dict())
            close(LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict())

    on_ranks(2, run)


def test_torchs_data_parallel_wrappers_take_only_replicas(launch, tmp_path):
    program = f"""
import pytest, torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
import horovod.torch as hvd
from tests.parallel.support import *

hvd.init()
store = "file://" + {str(tmp_path / "store")!r}
dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=4)
model = parallel_model(2)
hvd.broadcast_parameters(model.state_dict(), 0)
plain = plain_copy(model)
for wrap in DistributedDataParallel, FullyShardedDataParallel, fully_shard:
    with pytest.raises(ValueError, match=r"ranks ...... hold different shards of 0.weight"):
        wrap(model)
replicas = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][hvd.rank() % 2]
wrapped = DistributedDataParallel(model, process_group=replicas)
loss(wrapped, 0, hvd.rank() // 2).backward()
((loss(plain, 0, 0) + loss(plain, 0, 1)) / 2).backward()
for each in model, plain:
    torch.optim.SGD(each.parameters(), 1).step()
assert_same_weights(model, plain)
dist.barrier()
dist.destroy_process_group()
"""
    result = launch(4, program)
    assert result.returncode == 0, result.stderr
