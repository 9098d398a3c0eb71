"""Hugging Face models that no rank holds whole. Nothing imports transformers before it is used."""

from hvd.parallel._pretrained.guards import guard_transformers
from hvd.parallel._pretrained.loading import from_pretrained
from hvd.parallel._pretrained.saving import save_pretrained

__all__ = ["from_pretrained", "guard_transformers", "save_pretrained"]
