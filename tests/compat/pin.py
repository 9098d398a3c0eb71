"""Writes the folder of a release: its public surface, and files of every kind that users keep.

Run it once, on the build of the release, and never again for that release:

    mpiexec -n 2 python -m tests.compat.pin NAME
"""

import inspect
import pickle
import re
import sys
import textwrap
from pathlib import Path

import tensorflow as tf
import torch
from transformers.pytorch_utils import Conv1D

import horovod
import hvd
from tests.compat import samples, samples_runs, samples_tensorflow, surface
from tests.compat.releases import HERE, WRITERS, commit
from tests.harness.docs import ROOT

# The surface

PACKAGES = ["hvd", "hvd.exceptions", "hvd.elastic", "hvd.launch", "hvd.parallel", "hvd.train"]
FRONT_ENDS = "horovod.torch", "horovod.tensorflow", "horovod.keras"
MANUAL = set(re.findall(r"\w+", " ".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))))
SPECIAL = "__enter__", "__exit__", "__iter__", "__len__", "_iterate", "_process_batch"
BASICS = "_basics._get_process_set_ids_and_ranks"
# What no `__all__` lists, but the manual shows or Horovod's clients use.
UNLISTED = {
    "horovod": "__version__ runner",
    "horovod.common": "basics elastic exceptions process_sets util",
    "hvd.exceptions": "HorovodInternalError HorovodVersionMismatchError HostsUpdatedInterrupt",
    "hvd.torch.mpi_ops": BASICS,
    "hvd.tensorflow": "compression functions mpi_ops sync_batch_norm util",
    "hvd.tensorflow.mpi_ops": BASICS,
    "a process set": "process_set_id ranks mpi_comm",
    "a torch optimizer": "step zero_grad synchronize skip_synchronize load_state_dict "
    "add_param_group consolidate_state_dict set_backward_passes_per_step backward_passes_per_step "
    "op gradient_predivide_factor sparse_as_dense process_set _parameter_names",
    "an elastic sampler": "epoch processed_num num_replicas rank remaining_indices num_samples "
    "total_size",
    "a table shard": "state gradients set_gradients",
    "a placement": "shape dim ranges take group.process_set group.replicas",
    "a tensorflow tape": "gradient register_local_source get_local_and_global_gradients",
    "a tensorflow v1 optimizer": "compute_gradients apply_gradients get_slot get_slot_names "
    "variables register_local_var _optimizer",
    "a keras optimizer": "apply variables register_local_var",
    "a keras 2 optimizer": "compute_gradients get_gradients apply_gradients variables "
    "register_local_var _compute_gradients _allreduce _agg_helper.counter",
}


def module_names():
    """hvd's public modules, then every path under `horovod` that can be imported."""
    folder, theirs = Path(horovod.__file__).parent, []
    for path in folder.rglob("*.py"):
        name = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
        try:
            theirs.append(surface.module(name.removesuffix(".__init__")).__name__)
        except ImportError:
            continue  # not provided
    theirs.sort(key=lambda name: (surface.job_for(name) != "torch", "keras" in name, name))
    twins = [name.replace("horovod", "hvd") for name in theirs if name.startswith(FRONT_ENDS)]
    return PACKAGES + twins + theirs


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] in ("hvd", "horovod")


def line_for(name, value):
    if inspect.isroutine(value):
        return name + surface.signature(value)
    return f"{name} = {value!r}" if type(value) in (int, str) else name


def class_lines(name, kind, public):
    """Leaves out what a framework defines, and what the lines of a public base say."""
    bases = [base for base in kind.__mro__[1:-1] if base in public or not is_ours(base)]
    bases = [base for base in bases if base.__name__ != kind.__name__]
    nearest = [base for base in bases if not any(base in each.__mro__[1:] for each in bases)]
    # ABC and Generic are how it is written, and no promise.
    shown = " ".join(base.__name__ for base in nearest if base.__module__ not in ("abc", "typing"))
    has_call = is_ours(kind.__init__) or hasattr(kind, "_fields")
    yield name + (surface.signature(kind) if has_call else "") + (shown and f" < {shown}")
    own = [base for base in kind.__mro__[:-1] if base not in bases]
    is_horovods = not kind.__module__.startswith(("hvd.parallel", "hvd.train", "hvd.torch._"))
    fields = getattr(kind, "_fields", getattr(kind, "__dataclass_fields__", ()))
    for key in sorted({key for base in own for key in vars(base)}):
        is_shown = key in SPECIAL or (key[0] != "_" and (is_horovods or key in MANUAL))
        is_inherited = key != "forward" and any(hasattr(base, key) for base in bases)
        if is_shown and not is_inherited and key not in fields:
            yield line_for(f"{name}.{key}", getattr(kind, key))


def exports(section):
    owner = surface.OBJECTS[section]() if section in surface.OBJECTS else surface.module(section)
    twin = section.replace("horovod", "hvd") if section.startswith(FRONT_ENDS) else section
    names = getattr(sys.modules.get(twin), "__all__", []) + UNLISTED.get(twin, "").split()
    return {name: surface.member(owner, name) for name in sorted(set(names))}


def module_lines(found, earlier, public):
    """`earlier` has what each section before this one exports."""

    def has(source, name):
        value, other = found[name], earlier[source].get(name, found)
        return value is other or (inspect.ismodule(value) and inspect.ismodule(other))

    for source in earlier:
        if found and earlier[source].keys() == found.keys() and all(has(source, n) for n in found):
            return [f"from {source}: *"]
    aliases, lines = {}, []
    for name, value in found.items():
        source = next((source for source in earlier if has(source, name)), None)
        if source and "." not in name and not inspect.ismodule(value):
            aliases.setdefault(source, []).append(name)
        elif inspect.isclass(value):
            lines += class_lines(name, value, public)
        else:
            lines.append(name if value is hvd.__version__ else line_for(name, value))
    return [f"from {source}: {' '.join(names)}" for source, names in aliases.items()] + lines


def surface_text(modules):
    public = {
        each for found in modules.values() for each in found.values() if inspect.isclass(each)
    }
    sections, earlier = {}, {}
    for name, found in modules.items():
        sections[name], earlier[name] = module_lines(found, earlier, public), found
    for name in surface.OBJECTS:
        found = exports(name).items()
        sections[name] = [line_for(*each) if callable(each[1]) else each[0] for each in found]
    sections |= {command: surface.flags(command) for command in surface.COMMANDS}
    text = "# Written by pin.py. surface.py explains the lines.\n"
    wrap = textwrap.TextWrapper(100, subsequent_indent="    ", break_on_hyphens=False)
    for name, lines in sections.items():
        text += f"\n[{name}]\n" + "".join(wrap.fill(line) + "\n" for line in lines)
    return text


def callables(modules, job):
    """Each public function and class, by its first path."""
    paths = {}
    for module, found in modules.items():
        for name, value in found.items():
            if callable(value) and surface.job_for(module) == job:
                paths.setdefault(value, f"{module}:{name}")
    pickle.dumps(list(paths))  # or a commit would hold bytecode, which suits only this Python
    return {path: value for value, path in paths.items()}


# The files


def save(value, path):
    """In both of the ways that users pickle."""
    path.with_suffix(".pickle").write_bytes(pickle.dumps(value))
    torch.save(value, path.with_suffix(".pt"))


def write_parallel_model(folder):
    model = samples.parallel_model(Conv1D)
    optimizer = hvd.DistributedOptimizer(samples.adam(model), model.named_parameters())
    samples.step_model(model, optimizer)
    hvd.train.save_checkpoint(folder / "checkpoint", model, optimizer, state=samples.loop_state())
    torch.save(model.state_dict(), folder / f"state-dict-{hvd.rank()}.pt")
    samples.tables_loss(model["tables"]).backward()  # so that gradients are pending
    model["tables"].save(folder / "tables")
    (folder / f"model-{hvd.rank()}.pickle").write_bytes(pickle.dumps((model, optimizer)))
    torch.save(model, folder / f"model-{hvd.rank()}.pt")


def write_optimizers(folder):
    optimizers = {kind: samples.wrapped(kind) for kind in samples.WRAPPERS}
    stores = {kind: samples.stored(kind) for kind in samples.SERVERS}
    for pair in optimizers.values():
        samples.step_wrapped(*pair, 0)
    for pair in stores.values():
        samples.step_stored(*pair, 0)
    save(optimizers, folder / f"optimizers-{hvd.rank()}")
    (folder / f"stores-{hvd.rank()}.pickle").write_bytes(pickle.dumps(stores))


def write_commits(folder, names):
    held = {"values": samples.all_values(), "names": names}
    commit(hvd.elastic.ObjectState(**held), folder / "object-state.commit")
    commit(samples.Tally(7), folder / "own-state.commit")
    state = samples.torch_state("sharded", **held)
    samples.step_wrapped(state.model, state.optimizer, 0)
    state.scheduler.step()
    state.sampler.set_epoch(3)
    state.sampler.record_batch(0, 1)
    commit(state, folder / "torch-state.commit")


def write_runs(folder):
    samples_runs.train(folder / "long-run", samples_runs.STOPPED_AT)
    samples_runs.save_unlike_ranks(folder / "unlike-ranks")
    samples_runs.benchmark("-J", folder / "bench.json")


def write_tensorflow(folder, names):
    model = samples_tensorflow.trained(samples_tensorflow.model(), 1)
    commit(hvd.keras.elastic.KerasState(model, epoch=3), folder / "keras-state.commit")
    state = hvd.tensorflow.elastic.TensorFlowState([tf.Variable([1.0, 2.0])], names=names)
    commit(state, folder / "tensorflow-state.commit")
    if hvd.rank() == 0:
        model.save(folder / "model.keras")
        values = samples_tensorflow.compressors()
        (folder / "tensorflow-values.pickle").write_bytes(pickle.dumps(values))


def main(name):
    folder = HERE / name
    hvd.init()
    if hvd.size() != WRITERS or any(hvd.allgather_object(folder.exists())):
        sys.exit(f"Run this on {WRITERS} ranks, for a release that has no folder yet.")
    folder.mkdir(exist_ok=True)
    modules = {name: exports(name) for name in module_names()}
    write_parallel_model(folder)
    write_optimizers(folder)
    write_runs(folder)
    write_commits(folder, callables(modules, "torch"))
    write_tensorflow(folder, callables(modules, "tensorflow"))
    layer, text = samples.normalised(), surface_text(modules)
    if hvd.rank() == 0:
        (folder / "values.pickle").write_bytes(pickle.dumps(samples.all_values()))
        torch.save(samples.values(), folder / "values.pt")
        save(layer, folder / "batch-norm")
        (folder / "surface.txt").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
