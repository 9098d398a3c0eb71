"""A parser that names an unknown flag, and leaves the reporting of mistakes to its caller."""

import argparse
import itertools
import re
from collections.abc import Sequence
from typing import NoReturn


class UsageError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)  # argparse would print it on every rank

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        # argparse would take an unknown flag's value for the collective, and blame that.
        for word in itertools.takewhile(lambda word: word != "--", argv):
            if re.match(r"--?[a-zA-Z]", word) and not self._knows(word):
                flag = word.partition("=")[0]
                meant = (
                    f"-{flag}"
                    if f"-{flag}" in self._option_string_actions
                    else f"`{self.prog} --help`"
                )
                self.error(f"there is no flag {flag}; see {meant}")
        return self.parse_args(argv)

    def _knows(self, word: str) -> bool:
        if word.startswith("--"):
            return any(
                flag.startswith(word.partition("=")[0]) for flag in self._option_string_actions
            )
        action = self._option_string_actions.get(word[:2])
        if action is None or not word[2:3].isalpha():
            return action is not None
        # A value may be attached, as in -dhalf. But -np is not -n p, nor -op sum -o p.
        takes_words = action.metavar not in ("N", "SIZE")
        return takes_words and f"-{word}" not in self._option_string_actions
