"""A checkpoint takes what load_state_dict takes, and a load that fails is taken back."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import hvd
from hvd.train import CheckpointError, load_checkpoint, save_checkpoint
from hvd.train._checkpoint import differences, names, pieces
from tests.train import oracle
from tests.train.oracle import assert_identical


def compiled(module):
    return torch.compile(module, backend="eager")


def on_children(wrap):
    return lambda model: nn.ModuleDict({name: wrap(child) for name, child in model.items()})


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


WRAPPERS = [
    lambda model: model,
    compiled,
    nn.DataParallel,
    on_children(compiled),
    lambda model: compiled(ddp(on_children(checkpoint_wrapper)(model))),
    lambda model: checkpoint_wrapper(on_children(lambda each: ddp(compiled(each)))(model)),
]


def stepped(model):
    optimizer = oracle.adam(model)
    sum(param.square().sum() for param in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def contents(model, optimizer):
    state = [optimizer.state[param] for param in model.parameters()]
    return copy.deepcopy([[*model.parameters(), *model.buffers()], state])


def save_as_the_first_release_did(*arguments):
    """With the wrappers' prefixes, and without metadata."""
    notes_on = differences.notes_on

    def without_metadata(operation, content, *rest):
        return notes_on(operation, {k: v for k, v in content.items() if k != "metadata"}, *rest)

    with (
        mock.patch.object(names.Names, "plain", lambda _, name: name),
        mock.patch.object(differences, "notes_on", without_metadata),
    ):
        save_checkpoint(*arguments)


@pytest.mark.parametrize("save", [save_checkpoint, save_as_the_first_release_did])
def test_from_any_wrapper_into_any_other(on_ranks, tmp_path, save):
    def build(seed, wrap):
        torch.manual_seed(seed)
        norm = nn.BatchNorm1d(2)
        norm(torch.randn(3, 2))
        # The model's own "module" must not pass for a wrapper's.
        return stepped(wrap(nn.ModuleDict({"module": nn.Linear(2, 2), "norm": norm})))

    def run():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            for first, second in itertools.product(WRAPPERS, repeat=2):
                saved, resumed = build(0, first), build(1, second)
                save(tmp_path, *saved)
                load_checkpoint(tmp_path, *resumed)
                assert_identical(contents(*resumed), contents(*saved))
        finally:
            dist.destroy_process_group()

    on_ranks(1, run)


def quantization_aware():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(3, 5))
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(model)


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())


ADAPTING = {
    "observers": (quantization_aware, quantization_aware),
    "lazy": (lazy, lazy),
    "scripted": (lambda: nn.Linear(3, 5), lambda: torch.jit.script(nn.Linear(3, 5))),
    "parametrized": (lambda: parametrizations.spectral_norm(nn.Linear(3, 5)),) * 2,
    "renamed by a hook": (
        lambda: nn.utils.weight_norm(nn.Linear(3, 5)),
        lambda: parametrizations.weight_norm(nn.Linear(3, 5)),
    ),
}


@pytest.mark.parametrize("kind", ADAPTING)
def test_modules_that_adapt_to_what_they_load(on_ranks, tmp_path, kind):
    def run():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            build, rebuild = ADAPTING[kind]
            model, by_torch, resumed = build(), rebuild(), rebuild()
            model(torch.randn(4, 3))
        model, optimizer = stepped(model)
        reference, fresh = oracle.adam(by_torch), oracle.adam(resumed)
        by_torch.load_state_dict(model.state_dict())
        reference.load_state_dict(optimizer.state_dict())
        save_checkpoint(tmp_path, model, optimizer)
        load_checkpoint(tmp_path, resumed, fresh)
        assert_identical(resumed.state_dict(), by_torch.state_dict())
        assert_identical(fresh.state_dict()["state"], reference.state_dict()["state"])

    on_ranks(2, run)


def test_a_module_is_told_the_version_that_saved(on_ranks, tmp_path):
    class Doubled(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[f"{prefix}weight"] *= 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def run():
        torch.manual_seed(0)
        for kind, factor in (nn.Linear, 2), (Doubled, 1):
            saved, model = kind(2, 2), Doubled(2, 2)
            save_checkpoint(tmp_path, nn.Sequential(checkpoint_wrapper(saved)))
            for wrap in compiled, checkpoint_wrapper:
                load_checkpoint(tmp_path, nn.Sequential(wrap(model)))
                assert_identical(model.weight, saved.weight * factor)

    on_ranks(2, run)


def test_a_load_that_fails_late_on_one_rank_is_taken_back_on_all(on_ranks, tmp_path):
    class Annotated(nn.Linear):
        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, state):
            self.notes.update(state)

    def build(seed):
        torch.manual_seed(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = nn.Sequential(quantization_aware(), nn.LazyLinear(2), Annotated(2, 2))
        model[2].notes = {"seed": seed}
        return model, oracle.adam(model[2])

    def refuse(*_):
        if hvd.rank() == 1:
            raise ValueError("not here")

    def run():
        model, optimizer = build(0)
        optimizer.add_param_group({"params": model[0].parameters()})
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        save_checkpoint(tmp_path, model, optimizer)
        model, optimizer = build(1)
        model[0].requires_grad_(False)
        optimizer.register_load_state_dict_post_hook(refuse)

        def everything():
            tensors = [*model[0].state_dict().values(), *model[2].parameters()]
            return copy.deepcopy([tensors, model[2].notes, torch.get_rng_state()])

        before = everything()
        with pytest.raises(CheckpointError, match="not here"):
            load_checkpoint(tmp_path, model, optimizer)
        assert_identical(everything(), before)
        assert (len(optimizer.param_groups), len(optimizer.state)) == (1, 0)
        assert not model[0][0].weight.requires_grad
        assert model[1].has_uninitialized_params()
        assert model(torch.randn(4, 3)).shape == (4, 2)

    on_ranks(2, run)


def test_models_without_values_are_refused(on_ranks, tmp_path):
    def run():
        save_checkpoint(tmp_path, nn.Linear(3, 3))
        for call in load_checkpoint, save_checkpoint:
            with pytest.raises(CheckpointError, match=r"'weight' is on the meta device.*to_empty"):
                call(tmp_path, nn.Linear(3, 3, device="meta" if hvd.rank() else "cpu"))
        with pytest.raises(CheckpointError, match="'weight' has no shape yet"):
            save_checkpoint(tmp_path, nn.LazyLinear(3))

    on_ranks(2, run)


def test_names_that_look_like_those_of_parameters_from_outside(on_ranks, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.ParameterDict({name: nn.Parameter(torch.randn(3)) for name in ("#tag", "#2")})
        both = nn.ParameterList([*model.values(), nn.Parameter(torch.randn(3))])
        return model, *stepped(both)

    def run():
        (model, *saved), (fresh, *resumed) = build(0), build(1)
        save_checkpoint(tmp_path, model, saved[1])
        load_checkpoint(tmp_path, fresh, resumed[1])
        assert_identical(contents(*resumed), contents(*saved))

    on_ranks(2, run)


def test_a_state_that_is_too_long_for_a_header(on_ranks, tmp_path):
    def run():
        state = {"bytes": bytes(range(256)) * 100, "text": 'é"' * 9000, "list": list(range(9000))}
        with mock.patch.object(pieces, "_HEADER_NOTES", 20_000):
            save_checkpoint(tmp_path, nn.Identity(), state=state)
        assert load_checkpoint(tmp_path, nn.Identity()) == state

    on_ranks(2, run)
    for file in tmp_path.glob("*/*.safetensors"):
        assert int.from_bytes(file.read_bytes()[:8], "little") < 20_000  # the header's length
