"""Checks of arguments that the sweep and `links` share."""

import argparse
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from hvd.bench._files import is_replaceable


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
            end = "up" if most is None else f"to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is no whole number from {least} {end}")
        return int(text)

    return convert


def output_problem(json: str | None, plot: str | None) -> str | None:
    """Why these files could not be written after the measuring. Only rank 0's answer counts."""
    for path in filter(None, [json, plot]):
        folder = os.path.dirname(path) or "."
        if os.path.isdir(path) or not os.path.isdir(folder):
            return f"cannot write to {path!r}; name a file in a folder that exists"
        needed = [path] * os.path.exists(path) + [folder] * is_replaceable(Path(path))
        if not all(os.access(each, os.W_OK) for each in needed):
            return f"cannot write to {path!r}; it or its folder is read-only"
    if not plot:
        return None
    if json and os.path.realpath(json) == os.path.realpath(plot):
        return f"--json and --plot both name {plot!r}"
    if not plot.lower().endswith((".png", ".svg", ".pdf")):
        return f"cannot draw {plot!r}; name a .png, .svg or .pdf file"
    if importlib.util.find_spec("matplotlib") is None:
        return "--plot needs matplotlib, which hvd's `plot` extra installs"
    return None
