"""Checks of arguments that the sweep and `links` share."""

import argparse
import os
import re
from collections.abc import Callable


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]?)(?:i?b)?", text.strip().lower())
    count = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; write one like 4096, 64K or 1.5G")
    return count


def at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} up")
        return int(text)

    return convert


def output_problem(json: str | None, plot: str | None) -> str | None:
    """Why these files could not be written after the measuring."""
    for path in filter(None, [json, plot]):
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            return f"cannot write to {path!r}; name a file in a folder that exists"
    if plot and not plot.lower().endswith((".png", ".svg", ".pdf")):
        return f"cannot draw {plot!r}; name a .png, .svg or .pdf file"
    return None
