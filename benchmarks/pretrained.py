"""A Llama from `hvd.parallel.from_pretrained`, beside transformers' own tp_plan="auto" on Gloo.

    mpiexec -n 2 python benchmarks/pretrained.py speed
    mpiexec -n 2 python benchmarks/pretrained.py memory hvd
    mpiexec -n 2 python benchmarks/pretrained.py memory transformers

For speed, both run in the same processes, in turns. For memory each has its own, as it would
otherwise reuse what the other had freed. A rank has one thread.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import libraries
import peers
import torch
import transformers
from model_parallel import Rows, in_turns, resident
from transformers.distributed import DistributedConfig

import horovod.torch as hvd
from hvd import parallel

# 168 million parameters in float32. transformers needs head counts that the ranks divide.
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
TRAINING_BATCH = 4, 128


def load(library: str, folder: str) -> Any:
    if library == "hvd":
        return parallel.from_pretrained(folder)
    config = DistributedConfig(tp_plan="auto", tp_size=hvd.size())
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def trainer(library: str, model: Any) -> Callable[[torch.Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if library == "hvd":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def step(ids: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@torch.no_grad()
def generate(model: Any, ids: torch.Tensor) -> list[int]:
    return model.eval().generate(ids, min_new_tokens=16, max_new_tokens=16)[0].tolist()


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(SIZES["vocab_size"], shape, generator=torch.Generator().manual_seed(0))


def speed(folder: str) -> Rows:
    """Median milliseconds."""
    models = {library: load(library, folder) for library in ("hvd", "transformers")}
    generators = {library: partial(generate, model) for library, model in models.items()}
    trainers = {library: trainer(library, model) for library, model in models.items()}
    cases = {
        "generate 16 tokens, batch 1": (generators, tokens(1, 16), 15),
        "AdamW step, batch 1 x 16": (trainers, tokens(1, 16), 15),
        "AdamW step, batch {} x {}".format(*TRAINING_BATCH): (
            trainers,
            tokens(*TRAINING_BATCH),
            11,
        ),
    }
    rows = {}
    for label, (runs, ids, rounds) in cases.items():
        torch.testing.assert_close(*(run(ids) for run in runs.values()), atol=1e-2, rtol=0)
        times = in_turns({library: partial(run, ids) for library, run in runs.items()}, rounds)
        rows[label] = times | {"ratio": times["transformers"] / times["hvd"]}
    return rows


def memory(folder: str, library: str) -> Rows:
    """The most MiB that a rank has resident, beyond what it had before the load."""
    before, peaks = resident("VmRSS"), {}

    def record(phase: str) -> None:
        peaks[phase] = hvd.allreduce(resident("VmHWM") - before, op=hvd.Max)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak

    record("load")
    model = load(library, folder)
    generate(model, tokens(1, 16))  # transformers maps the file, and reads it only now
    record("load")
    save = partial(parallel.save_pretrained, model) if library == "hvd" else model.save_pretrained
    save(f"{folder}/saved")
    record("save")
    step = trainer(library, model)
    for _ in range(2):
        step(tokens(*TRAINING_BATCH))
    record("train")
    return {library: peaks}


def write_model(folder: str) -> None:
    """In a process of its own, which leaves no freed memory to this one."""
    model = f"LlamaForCausalLM(LlamaConfig(**{SIZES}))"
    program = f"import sys; from transformers import LlamaConfig, LlamaForCausalLM; {model}"
    command = [sys.executable, "-c", f"{program}.save_pretrained(sys.argv[1])", folder]
    subprocess.run(command, check=True)


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    libraries.load("Gloo")
    transformers.LlamaForCausalLM  # noqa: B018  (imports its code before any memory is measured)
    part = {"speed": speed, "memory": memory}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as own:
        if hvd.rank() == 0:
            write_model(own)
        rows = part(hvd.broadcast_object(own), *sys.argv[2:])
        if hvd.rank() == 0:
            print(f"\n{part.__doc__}\n")
            peers.print_table(rows)


if __name__ == "__main__":
    main()
