"""What from_pretrained reads and save_pretrained writes, and the memory that they take."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel._pretrained import deferred, files
from hvd.parallel._pretrained.deferred import Deferred
from tests.parallel.pretrained import close, load, same_logits, saved, tokens, train


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_a_rank_reads_each_of_its_elements_once_and_no_other(on_ranks, tmp_path, max_shard_size):
    def run():
        plain = saved(tmp_path, "fused", dtype=torch.bfloat16, max_shard_size=max_shard_size)
        read, sizes = files._read, []

        def counting(*args):
            sizes.append((part := read(*args)).numel())
            return part

        with mock.patch.object(files, "_read", counting):
            model = load(tmp_path, dtype=torch.float32)
        assert sum(sizes) == model.num_parameters() < 0.6 * plain.num_parameters()
        close(parallel.full_state_dict(model), plain.float().state_dict(), atol=0, rtol=0)
        assert load(tmp_path).dtype == torch.bfloat16

    on_ranks(2, run)


def peaks_beside_the_share(folder):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    hvd.init()
    saved(folder / "small")
    parallel.save_pretrained(load(folder / "small"), folder / "small")  # which loads the code
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model = load(folder / "large", dtype=torch.float32)
    parallel.save_pretrained(model, folder / "out")
    share = sum(param.nbytes for param in model.parameters())
    one_tensor = 2 * model.lm_head.weight.nbytes
    assert share / 2 < resident("VmHWM") - before < 1.3 * share + one_tensor < 1.6 * share


def test_loading_and_saving_take_little_more_than_the_share(on_ranks, launch, tmp_path):
    sizes = {"vocab_size": 8000, "hidden_size": 1024, "intermediate_size": 2048, "head_dim": 256}

    def write():
        saved(tmp_path / "large", dtype=torch.bfloat16, num_hidden_layers=6, **sizes)

    on_ranks(2, write)
    program = f"from {__name__} import *; peaks_beside_the_share(Path({str(tmp_path)!r}))"
    assert launch(2, program).returncode == 0


def test_files_as_people_have_them(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path, "bert")
        state, weights = plain.state_dict(), tmp_path / "model.safetensors"
        if hvd.rank() == 0:  # with old names, and with both ends of each tie
            old = {k.replace("Norm.weight", "Norm.gamma"): v.clone() for k, v in state.items()}
            save_file(old, weights, {"format": "pt"})
        hvd.barrier()
        with (
            mock.patch.object(deferred, "_BLOCK_BYTES", 1000),
            mock.patch.object(files, "_read", wraps=files._read) as read,
        ):
            model = load(tmp_path)
        ends = "word_embeddings.weight", "decoder.weight"
        assert all(index for (_, key, index), _ in read.call_args_list if key.endswith(ends))
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        same_logits(model, plain)
        if hvd.rank() == 0:
            weights.write_bytes(weights.read_bytes()[:-9])
        hvd.barrier()
        with pytest.raises(Exception, match="incomplete metadata"):
            load(tmp_path)
        if hvd.rank() == 0:
            weights.unlink()
            torch.save(state, tmp_path / "pytorch_model.bin")
        hvd.barrier()
        same_logits(load(tmp_path), plain)

    on_ranks(2, run)


def test_a_save_replaces_the_last_one_and_spares_other_files(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path, "gpt2")
        others = {"notes.txt", "model.fp16.safetensors", "README.md"}
        for name in others:
            (tmp_path / name).write_text("mine")
        model = load(tmp_path)
        for size in "20KB", "50KB", "1GB":
            close(train(model, 2, 1), train(plain, None, 1))
            with mock.patch.object(deferred, "_BLOCK_BYTES", 1500):
                model.save_pretrained(tmp_path, max_shard_size=size)
            close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())
            weights = {"model.safetensors"}
            if size != "1GB":
                index = tmp_path / "model.safetensors.index.json"
                weights = {index.name, *json.loads(index.read_text())["weight_map"].values()}
            configs = {"config.json", "generation_config.json"}
            assert names_in(tmp_path) == sorted(others | configs | weights)
            assert {(tmp_path / name).read_text() for name in others} == {"mine"}

    on_ranks(2, run)


def test_a_variant_of_a_compiled_model_replaces_only_its_own_files(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path)
        model, before = torch.compile(load(tmp_path)), names_in(tmp_path)
        for size in "20KB", "1GB":
            parallel.save_pretrained(model, tmp_path, variant="v", max_shard_size=size)
        assert names_in(tmp_path) == sorted([*before, "model.v.safetensors"])
        close(type(plain).from_pretrained(tmp_path, variant="v").state_dict(), plain.state_dict())

    on_ranks(2, run)


def test_a_save_on_rank_0_alone_is_named_in_the_error(launch, tmp_path):
    program = f"""
from tests.parallel.pretrained import *
hvd.init()
saved({str(tmp_path)!r})
model = load({str(tmp_path)!r})
if hvd.rank() == 0:
    model.save_pretrained({str(tmp_path)!r})
"""
    result = launch(2, program)
    assert result.returncode
    assert "save_pretrained, which all ranks must call" in result.stderr


def test_a_failed_save_raises_on_all_ranks_and_keeps_the_last_one(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path)
        model, before = load(tmp_path, 2), names_in(tmp_path)
        train(model, 2, 1)
        with (
            mock.patch("os.fsync", side_effect=[None, OSError("the disk is full")]),
            pytest.raises(OSError, match="the disk is full"),
        ):
            parallel.save_pretrained(model, tmp_path, max_shard_size="20KB")
        with pytest.raises(OSError, match=r"config\.json"):
            parallel.save_pretrained(model, tmp_path / "config.json")
        with pytest.raises(ValueError, match="model is a Linear"):
            parallel.save_pretrained(torch.nn.Linear(1, 1), tmp_path)
        assert names_in(tmp_path) == before
        same_logits(load(tmp_path), plain)

    on_ranks(4, run)


def test_the_writer_agrees_with_safetensors(tmp_path):
    rng = random.Random(0)
    dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64
    shapes = [[rng.randint(0, 9) for _ in range(rng.randint(0, 3))] for _ in range(100)]
    tensors = {f"é{i}": (9 * torch.rand(s)).to(rng.choice(dtypes)) for i, s in enumerate(shapes)}
    tensors["transposed"] = torch.rand(5, 3).T
    with mock.patch.object(deferred, "_BLOCK_BYTES", 20):
        files.save_file(tensors, tmp_path / "file", {"format": "pt"})
    close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)


def test_a_deferred_tensor_reads_only_when_it_must_and_keeps_what_is_written():
    values, reads = torch.arange(6.0).view(2, 3), []
    tensor = Deferred(
        lambda index: reads.append(index) or values.clone()[index], (2, 3), values.dtype
    )
    param = torch.nn.Parameter(tensor.double())
    assert not reads
    param.data[0].zero_()
    param.detach().add_(1)
    assert param.read().tolist() == [[1, 1, 1], [4, 5, 6]]
    assert len(reads) == 1


@contextlib.contextmanager
def before_each_change(action):
    """Calls `action` with the name of each method that is about to change a folder."""

    def preceded(name, method):
        return lambda *args, **options: (action(name), method(*args, **options))[1]

    names = "replace", "hardlink_to", "unlink"
    with mock.patch.multiple(Path, **{name: preceded(name, getattr(Path, name)) for name in names}):
        yield


@pytest.mark.parametrize(
    "sizes", [("50KB", "50KB"), ("30KB", "50KB"), ("1GB", "50KB"), ("50KB", "1GB"), ("1GB", "1GB")]
)
def test_a_save_that_stops_at_any_step_leaves_the_old_model_or_the_new(on_ranks, tmp_path, sizes):
    def run():
        old = saved(tmp_path / "old", max_shard_size=sizes[0])
        new = saved(tmp_path / "new", max_shard_size=sizes[1])
        with torch.no_grad():
            for param in new.parameters():
                param += 1
        copies = (tmp_path / str(number) for number in itertools.count())

        def copy(folder):
            return shutil.copytree(folder, next(copies))

        def save(folder):
            parallel.save_pretrained(new, folder, max_shard_size=sizes[1])

        def holds_new(folder):
            state = type(old).from_pretrained(folder).state_dict()
            is_new = torch.equal(state["lm_head.weight"], new.lm_head.weight)
            close(state, (new if is_new else old).state_dict(), atol=0, rtol=0)
            return is_new

        # A copy from before a step is what a kill there leaves, since no clean-up has run.
        folder, killed = copy(tmp_path / "old"), []
        with before_each_change(lambda _: killed.append(copy(folder))):
            save(folder)
        outcomes = [holds_new(left) for left in [*killed, folder]]
        assert outcomes == sorted(outcomes)
        assert (outcomes[0], outcomes[-1]) == (False, True)
        for left in killed:
            for scratch in left.glob(".saving-*"):
                shutil.rmtree(scratch)
        assert [holds_new(left) for left in killed] == outcomes[:-1]
        for left in killed:
            save(left)
            assert names_in(left) == names_in(folder) == names_in(tmp_path / "new")

        for step, failures in itertools.product(range(len(killed)), [1, 100]):
            folder = copy(tmp_path / "old")
            action = mock.Mock(side_effect=[None] * step + [OSError()] * failures + [None] * 100)
            with before_each_change(action):
                try:
                    save(folder)
                except OSError:
                    assert holds_new(folder) == outcomes[step]
                else:
                    assert holds_new(folder)
            if failures == 1 and not outcomes[step] and action.mock_calls[step].args != ("unlink",):
                assert names_in(folder) == names_in(tmp_path / "old")

    on_ranks(1, run)


@pytest.mark.parametrize("kind", ["1GB", "50KB", "adapter", "named adapter"])
def test_no_kill_pairs_weights_with_another_saves_configuration(on_ranks, tmp_path, kind):
    def run():
        from peft import LoraConfig, PeftModel, get_peft_model

        name = "tuned" if kind == "named adapter" else "default"
        inner = name.removeprefix("default")

        def make(number):
            if "adapter" not in kind:
                model = saved(tmp_path / "base", rms_norm_eps=number)
                model.lm_head.weight.data *= number
                return model
            base = saved(tmp_path / "base")
            torch.manual_seed(number)
            config = LoraConfig(
                target_modules=["q_proj"], lora_alpha=number, init_lora_weights=False
            )
            return get_peft_model(base, config, adapter_name=name)

        def holds_new(folder):
            model = type(plain).from_pretrained(tmp_path / "base" if "adapter" in kind else folder)
            if "adapter" in kind:
                model = PeftModel.from_pretrained(model, folder / inner)
            is_new = torch.allclose(model(tokens()).logits, new(tokens()).logits, atol=1e-5)
            same_logits(model, new if is_new else old)
            return is_new

        plain, old, new = saved(tmp_path / "base"), make(1.0), make(2.0)
        options = {} if "adapter" in kind else {"max_shard_size": kind}
        old.save_pretrained(folder := tmp_path / "out", **options)
        for path in folder.rglob("*"):
            os.utime(path, (0, 0))  # or both saves may fall in one tick of the file system's clock
        killed, outcomes = [], []
        with before_each_change(
            lambda _: killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))
        ):
            parallel.save_pretrained(new, folder, **options)
        for left in [*killed, folder]:
            try:
                outcomes.append(holds_new(left))
            except (OSError, json.JSONDecodeError):  # so do as the note says
                (note,) = (left / inner).glob(
                    "adapter_config.json" if "adapter" in kind else "config.json"
                )
                advice, *parts = re.split(r"\n--- (old|new) (\S+)\n", note.read_text())
                time = datetime.fromisoformat(re.search(r"older than (\S+),", advice)[1])
                read = [*note.parent.glob("*model.safetensors"), *note.parent.glob("*.index.json")]
                age = "old" if read[0].stat().st_mtime < time.timestamp() else "new"
                for at in range(0, len(parts), 3):
                    if parts[at] == age:
                        note.with_name(parts[at + 1]).write_text(parts[at + 2])
                outcomes.append(holds_new(left))
        assert outcomes == sorted(outcomes)
        assert (outcomes[0], outcomes[-1]) == (False, True)

    on_ranks(1, run)


def test_a_first_save_that_is_killed_does_not_load_with_default_settings(on_ranks, tmp_path):
    def run():
        plain, folder, seen = saved(tmp_path / "base"), tmp_path / "out", []
        with before_each_change(lambda _: seen.append(names_in(folder))):
            parallel.save_pretrained(plain, folder)
        assert {"config.json" in names for names in seen if "model.safetensors" in names} == {True}

    on_ranks(1, run)


def test_shards_are_replaced_on_a_file_system_without_hard_links(on_ranks, tmp_path):
    def run():
        plain = saved(tmp_path, max_shard_size="20KB")
        model = load(tmp_path)
        for _ in range(2):
            close(train(model, 2, 1), train(plain, None, 1))
            with mock.patch.object(Path, "hardlink_to", side_effect=PermissionError):
                parallel.save_pretrained(model, tmp_path, max_shard_size="20KB")
            close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())
            same_logits(load(tmp_path), plain)
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            shards = {path.name for path in tmp_path.glob("*.safetensors")}
            assert shards == set(index["weight_map"].values())

    on_ranks(2, run)
