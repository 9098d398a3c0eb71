"""The YAML file of --config-file."""

import difflib
import re
from collections.abc import Iterator

import yaml

from hvd.launch import _text_files
from hvd.launch._messages import excerpt, say
from hvd.launch._options.tuning import OPTIONS, Option

CONTROLLER = "CONTROLLER"  # among the values that `read` returns, the one that is no variable


def _controller(text: str) -> str:
    if text.lower() not in ("mpi", "gloo"):
        raise ValueError(f"is {excerpt(text)}. Give mpi or gloo.")
    return text.lower()


_OPTIONS = {o.key: o for o in (*OPTIONS, Option(CONTROLLER, "controller", _controller, ""))}
_SECTIONS = {option.key.partition(".")[0] for option in OPTIONS}


class _Reader(yaml.reader.Reader):
    """PyYAML's reader of bytes, except that a Latin-1 letter in a comment does not stop it."""

    def update(self, length: int) -> None:
        self.buffer = self.raw_buffer.decode(self.encoding, errors="replace")


def read(path: str) -> dict[str, str]:
    """The file's parsed values by `Option.variable`. A ValueError names the line at fault."""
    text = _without_tabs(_text_files.plain(_Reader(_text_files.read(path)).buffer))
    try:
        # Nodes, rather than loaded values, know their lines, and keep a number's text.
        root = yaml.compose(text, yaml.SafeLoader)
        return dict(_values(path, root, prefix="")) if root else {}
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
    except yaml.reader.ReaderError as error:
        line, cause = text.count("\n", 0, error.position) + 1, error.reason
    except RecursionError:
        line, cause = 1, "it is nested too deeply"
    advice = _text_files.encoding_advice(text, "".join(text.split("\n")[line - 1 : line]))
    raise ValueError(f"{path}, line {line}: this is not valid YAML: {cause}.{advice}")


def _without_tabs(text: str) -> str:
    """YAML forbids tabs, but editors insert them. Each stands for the file's own indentation."""
    indentation = re.search(r"^ +(?=\w)", text, re.MULTILINE)
    return text.expandtabs(min(len(indentation[0]), 8) if indentation else 2)


def _values(path: str, parent: yaml.Node, prefix: str) -> Iterator[tuple[str, str]]:
    if _is_empty(parent):
        return
    if not isinstance(parent, yaml.MappingNode):
        holder = prefix.rstrip(".") or "the file"
        raise ValueError(f"{_where(path, parent)}: {holder} must hold lines like 'name: value'.")
    yaml.SafeLoader("").flatten_mapping(parent)  # applies "<<: *anchor"
    for name, node in parent.value:
        key = prefix + (name.value if isinstance(name, yaml.ScalarNode) else "?")
        if key in _SECTIONS:
            yield from _values(path, node, prefix=f"{key}.")
        elif key not in _OPTIONS:
            close = difflib.get_close_matches(key[:80], [*_OPTIONS, *_SECTIONS], n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            say(f"{_where(path, name)}: {excerpt(key)} is unknown, and ignored.{hint}")
        elif not _is_empty(node):
            try:
                yield _OPTIONS[key].variable, _parse(_OPTIONS[key], node)
            except ValueError as error:
                raise ValueError(f"{_where(path, node)}: {key} {error}") from None


def _parse(option: Option, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("holds a list or a section. Give a single value.")
    if _text_files.UNDECODABLE in node.value:
        raise ValueError(f"is {excerpt(node.value)}, which is not UTF-8. Save the file as UTF-8.")
    return option.parse(node.value)


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _where(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
