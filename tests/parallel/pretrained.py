"""Tiny Hugging Face models of random weights, and their training. Runs on the ranks."""

import functools
import warnings

import torch

import horovod.torch as hvd
from hvd import parallel

VOCABULARY = 37  # which no number of ranks above 1 divides
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "intermediate_size": 16, "experts_implementation": "eager"}
# The class, and what its config has beside the sizes.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _GROUPED),
    "9 heads, 3 keys, tied": (
        "LlamaForCausalLM",
        {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
        | {"tie_word_embeddings": True},
    ),
    "1 key, biases": ("Qwen2ForCausalLM", {"num_key_value_heads": 1}),
    "norm of each head": ("Qwen3ForCausalLM", _GROUPED),
    "norm across heads": ("Olmo2ForCausalLM", {"num_key_value_heads": 2}),
    "fused": ("Phi3ForCausalLM", {"num_key_value_heads": 2}),
    "fused by head": ("GPTNeoXForCausalLM", {}),
    "scaled embedding": ("Gemma3ForCausalLM", _GROUPED),
    "latent attention": ("DeepseekV3ForCausalLM", _LATENT | {"num_key_value_heads": 4}),
    "experts": ("MixtralForCausalLM", _GROUPED | _EXPERTS),
    "gpt2": ("GPT2LMHeadModel", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "bert": ("BertForMaskedLM", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
}

# The models compute their norms, softmax and loss in float32 whatever their dtype.
close = functools.partial(torch.testing.assert_close, atol=2e-5, rtol=1e-5)


def saved(folder, family="llama", *, dtype=torch.float64, max_shard_size="1GB", **changes):
    """The plain model, which rank 0 has saved in `folder`."""
    import transformers

    name, options = FAMILIES.get(family, (family, {}))
    kind = getattr(transformers, name) if isinstance(name, str) else name
    torch.manual_seed(0)
    model = kind(kind.config_class(**_SIZES | options | changes)).to(dtype).eval()
    with torch.no_grad():  # or a misplaced bias would be as good as the right one
        for param in model.parameters():
            param += 0.1 * torch.randn_like(param) * (param.ndim == 1)
    if hvd.rank() == 0:
        model.save_pretrained(folder, max_shard_size=max_shard_size)
    hvd.barrier()
    return model


def load(folder, k=None, **options):
    """`from_pretrained`, where a block that has to gather is a failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "from_pretrained")
        return parallel.from_pretrained(folder, k, **options)


def tokens(seed=0, rows=2):
    return torch.randint(3, VOCABULARY, (rows, 7), generator=torch.Generator().manual_seed(seed))


def same_logits(model, plain):
    close(model(input_ids=tokens()).logits, plain(input_ids=tokens()).logits)


def train(model, k=None, steps=3):
    """The losses on 4 sequences a step: as one process, or shared out among groups of `k`."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.9)
    if k:
        optimizer = hvd.DistributedOptimizer(optimizer)
    losses = []
    for step in range(steps):
        ids = tokens(step, 4).chunk(hvd.size() // k)[hvd.rank() // k] if k else tokens(step, 4)
        optimizer.zero_grad()
        loss = model.train()(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(hvd.allreduce(loss.detach()) if k else loss.detach())
    model.eval()
    return torch.stack(losses)
