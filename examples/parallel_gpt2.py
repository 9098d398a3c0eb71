"""Split Hugging Face's distilgpt2 over the ranks, check it against the plain model, and tune it.

    mpiexec -n 2 python examples/parallel_gpt2.py

With `-n 4` and `--partitions 2`, two such pairs of ranks train on different sentences.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import horovod.torch as hvd
from hvd import parallel
from hvd.parallel import ColumnSplit, HeadSplit, RowSplit, VocabSplit

SENTENCES = [
    "A ring allreduce passes each chunk from rank to rank.",
    "A column layer gives each rank its own output features.",
    "A row layer sums the partial products of all ranks.",
    "A broadcast sends the root's weights to its replicas.",
]


def plan(heads):
    """Each block costs two allreduces forward and two backward."""
    return {
        "transformer.wte": VocabSplit(),
        "transformer.h.*.attn": HeadSplit(heads, ["num_heads", "split_size"]),
        "transformer.h.*.attn.c_attn": ColumnSplit(gather_out=False, fused=3, heads=heads),
        "transformer.h.*.attn.c_proj": RowSplit(input_is_parallel=True, heads=heads),
        "transformer.h.*.mlp.c_fc": ColumnSplit(gather_out=False),
        "transformer.h.*.mlp.c_proj": RowSplit(input_is_parallel=True),
        "lm_head": ColumnSplit(),  # tied to the embedding
    }


def fine_tune(model, batch, steps, partitions):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    targets = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)[:, 1:]
    model.train()
    model.lm_head.gather_out = False  # the loss needs only each rank's own logits
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        logits = model(**batch).logits[:, :-1]
        loss = parallel.vocab_parallel_cross_entropy(logits, targets, num_partitions=partitions)
        loss.backward()
        parallel.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        report(f"step {step}: loss {hvd.allreduce(loss.detach(), name='loss'):.3f}")
    model.lm_head.gather_out = True
    model.eval()


def count(model):
    return f"{sum(param.numel() for param in model.parameters()) / 1e6:.1f} million parameters"


def report(line):
    if hvd.rank() == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--partitions", type=int, help="ranks that share a model (default: all)")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    hvd.init()
    partitions = args.partitions or hvd.size()
    replica, replicas = hvd.rank() // partitions, hvd.size() // partitions
    torch.manual_seed(replica)  # so that replicas draw different dropout masks
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES[replica::replicas], padding=True, return_tensors="pt")

    model = AutoModelForCausalLM.from_pretrained(args.model)
    report(f"the plain model has {count(model)}")
    with torch.no_grad():
        expected = model(**batch).logits
        parallel.parallelize(model, plan(model.config.n_head), partitions)
        found = model(**batch).logits
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    report(f"a rank holds {count(model)}; logits differ by {(found - expected).abs().max():.1e}")

    fine_tune(model, batch, args.steps, partitions)
    prompt = tokenizer("A row layer", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    report(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
