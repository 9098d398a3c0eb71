"""Models that share, freeze, recompute or compile, each against one process on the joined batch."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from tests.torch.oracle import Heads, batch, error, network, sgd


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("zeroed", ["optimizer", "module"])
def test_gan_whose_two_models_use_the_same_names(check, zeroed, set_to_none):
    def loop(job):
        models = nn.ModuleList([network(), network()])
        generator, critic = models
        optimizers = [job.wrap(sgd(model), model) for model in models]
        zero_generator, zero_critic = optimizers if zeroed == "optimizer" else models
        for step in range(3):
            zero_critic.zero_grad(set_to_none)  # drops what the generator's pass left there
            job.loss(critic, step).backward()
            job.loss(lambda x: -critic(generator(x).detach()), step).backward()
            optimizers[1].step()
            zero_generator.zero_grad(set_to_none)
            job.loss(lambda x: critic(generator(x)), step + 10).backward()
            optimizers[0].step()
        return models

    check(loop)


def test_optimizers_that_share_a_trunk(check):
    def loop(job):
        model = Heads()
        optimizers = [job.wrap(sgd(nn.ModuleList([model.trunk, h]))) for h in model.heads[:2]]
        for step, task in enumerate([0, 1, 1, 0, 0, 1]):
            optimizers[task].zero_grad()
            job.loss(model.through(task), step).backward()
            optimizers[task].step()
        return model

    check(loop)


def test_frozen_thawed_tied_and_added_parameters(check):
    def loop(job):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        model[1].weight = model[0].weight
        model[0].count = nn.Parameter(torch.tensor([3]), requires_grad=False)
        model[2].requires_grad_(False)
        optimizer = job.wrap(sgd(model[:3], weight_decay=0.1), model)
        for step in range(6):
            if step == 2:
                model[2].requires_grad_(True)
                model[0].bias.requires_grad_(False)
            if step == 4:
                optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.05})
            model.zero_grad()
            job.loss(model, step).backward()
            optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_of_a_reused_block(check, reentrant):
    def loop(job):
        model = nn.ModuleList([nn.Linear(4, 4), network()])
        optimizer = job.wrap(sgd(model), model)
        block = functools.partial(checkpoint, model[1], use_reentrant=reentrant)
        for step in range(3):
            optimizer.zero_grad()
            job.loss(lambda x: block(block(model[0](x))), step).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    check(loop)


def test_autograd_grad_and_hand_made_gradients(check):
    def loop(job):
        model = network()
        params = list(model.parameters())
        optimizer = job.wrap(sgd(model), model)
        for step in range(2):
            job.loss(model, step).backward()
            torch.autograd.grad(job.loss(model, 9), params)  # must leave the gradients alone
            optimizer.step()
            grads = torch.autograd.grad(job.loss(model, step + 5), params)
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()
            optimizer.zero_grad()
        return model

    check(loop)


def test_channels_last(check):
    def loop(job):
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        optimizer = job.wrap(torch.optim.Adam(model.parameters(), fused=True), model)
        for step in range(2):
            optimizer.zero_grad()
            job.total(
                lambda rank, s=step: model(batch(s, rank)[0].view(1, 2, 2, 5)).square().sum()
            ).backward()
            optimizer.step()
        return model

    check(loop)


@pytest.mark.parametrize("compiled", ["model", "whole step"])
def test_torch_compile(check, compiled):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model)
        forward = torch.compile(model, backend="aot_eager") if compiled == "model" else model

        def train(inputs, targets):
            optimizer.zero_grad()
            nn.functional.mse_loss(forward(inputs), targets).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        if compiled == "whole step":
            train = torch.compile(train, backend="eager")
        for step in range(3):
            train(*map(torch.cat, zip(*(batch(step, rank) for rank in job.ranks), strict=True)))
        torch.compiler.reset()
        return model

    check(loop, size=2)


def test_a_backward_pass_that_raises_half_way(check):
    def loop(job):
        model = Heads()
        optimizer = job.wrap(sgd(model), model)
        for step in range(4):
            failing = next(model.trunk.parameters()).register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                job.loss(model.through(0), 9).backward()
            failing.remove()
            (optimizer if step % 2 else model).zero_grad()
            job.total(lambda rank, s=step: error(model.through(rank % 2), s, rank)).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    check(loop)


def test_a_hook_of_the_programs_sees_reduced_gradients(check):
    def loop(job):
        model = network()
        optimizer = job.wrap(sgd(model), model)

        def clamp(param):
            param.grad.clamp_(-0.05, 0.05)

        for param in model.parameters():
            param.register_post_accumulate_grad_hook(clamp)
        for step in range(3):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            optimizer.step()
        return model

    check(loop)
