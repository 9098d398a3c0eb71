"""Fine-tune a Hugging Face language model that is split over the ranks, on a text file.

    mpiexec -n 2 python examples/fine_tune_llm.py --save tuned

Any number of ranks gives the losses of one process, unless the model has dropout. With `-n 4` and
`--tensor-parallel 2`, two pairs of ranks each take half of every batch.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import horovod.torch as hvd
from hvd import parallel

README = Path(__file__).parents[1] / "README.md"
BATCH, LENGTH = 4, 32  # sequences in a step, over all replicas, and tokens in each


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--text", type=Path, default=README)
    parser.add_argument(
        "--tensor-parallel", type=int, help="ranks that share a model (default: all)"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lora", action="store_true", help="train only an adapter; needs peft")
    parser.add_argument("--save", type=Path, help="a folder for the result")
    return parser.parse_args()


def batches(tokenizer, text):
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return ids[: len(ids) - len(ids) % (BATCH * LENGTH)].view(-1, BATCH, LENGTH)


def report(line):
    if hvd.rank() == 0:
        print(line, flush=True)


def main():
    args = arguments()
    hvd.init()
    torch.manual_seed(0)
    k = args.tensor_parallel or hvd.size()
    if BATCH * k % hvd.size():
        sys.exit(f"Groups of {k} of the {hvd.size()} ranks cannot share {BATCH} sequences evenly.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    data = batches(tokenizer, args.text.read_text(encoding="utf-8"))

    model = parallel.from_pretrained(args.model, tensor_parallel=k, dtype=torch.float32)
    report(f"rank 0 holds {model.num_parameters() / 1e6:.1f} million parameters")
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-3 if args.lora else 1e-4)
    optimizer = hvd.DistributedOptimizer(optimizer, trained.items())

    model.train()
    for step in range(args.steps):
        # The ranks of a group pass the same sequences.
        ids = data[step % len(data)].chunk(hvd.size() // k)[hvd.rank() // k]
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        report(f"step {step + 1}: loss {hvd.allreduce(loss.detach(), name='loss'):.4f}")

    tokens = model.eval().generate(input_ids=data[0, :1, :8], max_new_tokens=16, do_sample=False)
    report(tokenizer.decode(tokens[0]))
    if args.save:
        parallel.save_pretrained(model, args.save)
        if hvd.rank() == 0:
            tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
