"""Libraries built on torch.distributed, started as the manual says, equal one process."""

import re
import socket
import sys
import textwrap

import pytest

from tests.harness import mpi
from tests.harness.launcher import horovodrun, plain_environment

__all__ = ["horovodrun", "plain_environment"]

pytestmark = pytest.mark.own_job

OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}

PRELUDE = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, TensorDataset
    from tests.c10d.models import *

    def examples(steps=range(STEPS)):
        return TensorDataset(*map(torch.cat, zip(*batches(steps=steps))))

    def finish():
        from hvd._c10d import start

        messages = start._default.sets[0].engine.counters["round_messages"]
        assert messages > STEPS, messages
        print(f"done on {dist.get_world_size()} x {dist.get_backend()}\\n", end="")
    """


def script(source):
    return textwrap.dedent(PRELUDE) + textwrap.dedent(source)


def torchrun(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return mpi.run([sys.executable, "-m", "torch.distributed.run", *flags.split(), path], OFFLINE)


def assert_done(result):
    assert (result.returncode, result.stdout.count("done on 2 x hvd")) == (0, 2), result.stderr


def test_the_example():
    result = torchrun(mpi.ROOT / "examples" / "torch_distributed.py")
    assert result.returncode == 0, result.stderr
    loss = re.search(r"step 300  loss (\S+)  on 2 x hvd", result.stdout)[1]
    assert float(loss) < 0.05  # from 0.4


def test_lightning_with_torchmetrics(launch):
    """Lightning starts the second rank itself."""
    source = """
        import lightning, torchmetrics
        from lightning.pytorch.strategies import DDPStrategy

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.network = network()
                self.error = torchmetrics.MeanSquaredError().set_dtype(torch.float64)

            def prepare_data(self):
                "Lightning waits for this in a Gloo group, which must work beside ours."

            def configure_optimizers(self):
                return sgd(self.parameters())

            def training_step(self, parts):
                return nn.functional.mse_loss(self.network(parts[0]), parts[1])

            def validation_step(self, parts):
                self.error.update(self.network(parts[0]), parts[1])
                self.log("metric", self.error)
                self.log("mean", self.training_step(parts), sync_dist=True)

        def loader(dataset):
            own = torch.utils.data.DistributedSampler(dataset, 2, trainer.global_rank, False)
            return DataLoader(dataset, BATCH // 2, sampler=own)

        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=DDPStrategy(process_group_backend="hvd"),
            precision="64-true",
            max_epochs=1,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(module := Module(), loader(examples()), loader(examples([9])))

        assert_same(module.network, alone := train(network()))
        loss = backward(alone, *batch(9)).item()
        for name in "metric", "mean":
            assert_close(trainer.callback_metrics[name].item(), loss, atol=1e-7)
        saved = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        assert_same(saved.network, alone)
        finish()
        """
    assert_done(launch(None, script(source), env=OFFLINE))


def test_accelerate_and_torchmetrics_under_horovodrun(horovodrun):
    source = """
        import accelerate, torchmetrics

        dist.init_process_group("hvd")
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)

        rank = accelerator.process_index
        model, loader = network(seed=rank), DataLoader(examples(), BATCH // 4)
        model, optimizer, loader = accelerator.prepare(model, sgd(model.parameters()), loader)
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
        assert_same(model, alone := train(network()))

        inputs, targets = batch(9)
        with torch.inference_mode():
            loader = accelerator.prepare(DataLoader(inputs[:11], 2))
            outputs = [accelerator.gather_for_metrics(model(part)) for part in loader]
            assert_close(torch.cat(outputs), alone(inputs[:11]))
        assert accelerate.utils.gather_object([rank]) == [0, 1]

        # One sums its state, and the other gathers the ranks' unequal lists.
        own = slice(5, None) if rank else slice(5)
        for kind in torchmetrics.MeanAbsoluteError, torchmetrics.SpearmanCorrCoef:
            metric, local = kind(), kind(sync_on_compute=False)
            metric.update(inputs[own, 0], targets[own, 0])
            local.update(inputs[:, 0], targets[:, 0])
            assert_close(metric.compute(), local.compute(), atol=1e-6)
        finish()
        accelerator.end_training()
        """
    assert_done(horovodrun("-np", 2, "--torch-env", script=script(source), env=OFFLINE))


def test_the_hugging_face_trainer(tmp_path):
    source = """
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

        def llama(seed):
            torch.manual_seed(seed)
            sizes = dict(vocab_size=40, hidden_size=16, intermediate_size=32)
            config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
            return LlamaForCausalLM(config)

        def loss_of(model, ids):
            return model(input_ids=ids, labels=ids).loss

        def rows(ids):
            return [{"input_ids": row, "labels": row} for row in ids]

        dist.init_process_group("hvd")
        arguments = TrainingArguments(
            "output",
            use_cpu=True,
            per_device_train_batch_size=BATCH // 4,
            per_device_eval_batch_size=BATCH // 4,
            gradient_accumulation_steps=2,
            num_train_epochs=STEPS,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_steps=STEPS,
            disable_tqdm=True,
        )

        # An epoch is one step, so the shuffle changes nothing.
        ids = torch.randint(40, (BATCH, 8), generator=torch.Generator().manual_seed(0))
        model = llama(dist.get_rank())
        optimizers = sgd(model.parameters()), None
        trainer = Trainer(model, arguments, train_dataset=rows(ids), optimizers=optimizers)
        trainer.train()

        alone = train(llama(0), [[ids]] * STEPS, backward=lambda *args: loss_of(*args).backward())
        assert_same(model, alone, atol=1e-6)
        assert_close(trainer.evaluate(rows(ids))["eval_loss"], loss_of(alone, ids).item(), 1e-5)
        logits = torch.from_numpy(trainer.predict(rows(ids[:11])).predictions)
        assert_close(logits, alone(ids[:11]).logits, atol=1e-5)
        assert_same(LlamaForCausalLM.from_pretrained(f"output/checkpoint-{STEPS}"), model, atol=0)
        finish()
        """
    (tmp_path / "script.py").write_text(script(source))
    assert_done(torchrun("script.py"))
