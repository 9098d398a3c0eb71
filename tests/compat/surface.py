"""Reads a release's surface.txt, and finds what no longer holds. Imports no framework.

[section]              a module, a command, or a key of OBJECTS
name                   it exists; a dotted name is a member of a class or of an object
name = value           a constant
name(a, b=1) < Base    its signature, and for a class what it derives from
from module: a b       these names are as in that section, members included
from module: *         all of them are, and they are the very same objects
-f --flag VALUE        a command's flag, with its spellings and the values that it takes
"""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import itertools
import re
import runpy
import sys
from unittest import mock

import hvd

COMMANDS = {"horovodrun": "hvd.launch", "hvd-bench": "hvd.bench"}


def module(name):
    return importlib.import_module(name)


def torch_optimizer():
    torch = module("torch")
    return hvd.DistributedOptimizer(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1))


def tables():
    parallel = module("hvd.parallel")
    return parallel.ShardedEmbeddingTables([parallel.Table("t", 2, 1, None)])


def tape():
    return module("hvd.tensorflow").DistributedGradientTape(module("tensorflow").GradientTape())


def v1_optimizer():
    plain = module("tensorflow").compat.v1.train.GradientDescentOptimizer(0.1)
    return module("hvd.tensorflow").DistributedOptimizer(plain)


def keras_optimizer(package):
    return module("hvd.keras").DistributedOptimizer(module(package).optimizers.SGD())


# What calls return, and no import reaches.
OBJECTS = {
    "a process set": lambda: hvd.global_process_set,
    "a torch optimizer": torch_optimizer,
    "an elastic sampler": lambda: module("hvd.torch").elastic.ElasticSampler(range(2)),
    "a table shard": lambda: tables().shards[0],
    "a placement": lambda: module("hvd.parallel").placement_of(tables().shards[0].weight),
    "a tensorflow tape": tape,
    "a tensorflow v1 optimizer": v1_optimizer,
    "a keras optimizer": lambda: keras_optimizer("keras"),
    "a keras 2 optimizer": lambda: keras_optimizer("tf_keras"),
}


def job_for(section):
    """The kind of job in which a section can be checked."""
    if section in COMMANDS:
        return None
    if "keras 2" in section:
        return "keras2"
    return "tensorflow" if re.search("tensorflow|keras", section) else "torch"


def read(path):
    """Each section's lines."""
    sections = {}
    for line in re.sub(r"\n +", " ", path.read_text()).splitlines():
        if line.startswith("["):
            lines = sections[line[1:-1]] = []
        elif line and not line.startswith("#"):
            lines.append(line)
    return sections


def name_in(line):
    return re.match(r"[\w.]+", line)[0]


def entries(sections, section):
    """Each line with aliases written out, and the module that must hold the same object, if any."""
    for line in sections[section]:
        if alias := re.fullmatch(r"from (\S+): (.*)", line):
            source, names = alias[1], alias[2].split()
            for entry, _ in entries(sections, source):
                if names == ["*"] or name_in(entry).partition(".")[0] in names:
                    yield entry, source if names == ["*"] else None
        else:
            yield line, None


def member(owner, name):
    return functools.reduce(getattr, name.split("."), owner)


class Text(str):
    __repr__ = str.__str__


def signature(function):
    """As text, without annotations, and without the modules in which defaults are defined."""

    def plain(parameter):
        default = parameter.default
        if default is hvd.global_process_set:
            default = Text("global_process_set")
        elif default is not parameter.empty and callable(default):
            default = Text(default.__name__)
        elif hasattr(default, "name"):  # a member of an enum
            default = Text(default.name)
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(plain, inspect.signature(function).parameters.values())))


def parameters(text):
    """The positional names in order, the names that may be keywords, the defaults, * and **."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    keywords = [each.arg for each in found.args + found.kwonlyargs]
    padded = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [each.arg for each in found.kwonlyargs]
    defaults = {name: node and ast.unparse(node) for name, node in zip(names, padded, strict=True)}
    return positional, set(keywords), defaults, bool(found.vararg), bool(found.kwarg)


def still_takes(old, new):
    """Whether every call that fits the signature `old` fits `new`, and means the same."""
    order, keywords, defaults, star, stars = parameters(old)
    new_order, new_keywords, new_defaults, new_star, new_stars = parameters(new)
    return (
        (new_order if star else new_order[: len(order)]) == order
        and keywords <= new_keywords
        and all(value in (None, new_defaults.get(name)) for name, value in defaults.items())
        and all(value or name in defaults for name, value in new_defaults.items())
        and star <= new_star
        and stars <= new_stars
    )


def fault(owner, line, source):
    """How `owner` departs from a line, or None."""
    name, call, bases, constant = re.fullmatch(
        r"([\w.]+)(\(.*\))?(?: < (.*))?(?: = (.*))?", line
    ).groups()
    try:
        value = member(owner, name)
    except AttributeError:
        return "is gone"
    if call and not still_takes(call, signature(value)):
        return f"now takes {signature(value)}"
    if constant and repr(value) != constant:
        return f"is now {value!r}"
    if bases and not set(bases.split()) <= {base.__name__ for base in value.__mro__[1:]}:
        return f"now derives from {value.__mro__[1:]}"
    if source and not inspect.ismodule(value) and value != member(module(source), name):
        return f"is no longer that of {source}"
    return None


def faults(release, job):
    """The number of lines checked in the sections for this kind of job, and those that fail."""
    sections, count, found = read(release / "surface.txt"), 0, []
    for section in [section for section in sections if job_for(section) == job]:
        owner = OBJECTS[section]() if section in OBJECTS else module(section)
        for line, source in entries(sections, section):
            count += 1
            if problem := fault(owner, line, source):
                found.append(f"[{section}] {line} {problem}")
    return count, found


def run_command(command, *arguments):
    """The exit status and the output of a command line that starts no job, run in this process."""
    output, status = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", [command, *arguments]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            runpy.run_module(COMMANDS[command], run_name="__main__")
        except SystemExit as leaving:
            status = leaving.code
    return status, output.getvalue()


def flags(command):
    """A line for each entry of the command's help."""
    for entry in re.findall(r"^  (-\S+(?: \S+)*)", run_command(command, "--help")[1], re.MULTILINE):
        spellings = [part.split() for part in entry.split(", ")]
        values = itertools.takewhile(lambda word: not word[0].islower(), spellings[-1][1:])
        yield " ".join([*(words[0] for words in spellings), *("VALUE" for _ in values)])
