"""The elastic state of a Keras model and its optimizer."""

from collections.abc import Sequence
from typing import Any

from hvd import _collectives, _runtime
from hvd._common import explain
from hvd._gradients import identity
from hvd._keras import extras, slots, values
from hvd._keras.state import build, ids_of, optimizers_of, state_of, variables_stepped_by, without
from hvd._keras.variables_state import VariablesState
from hvd._keras.versions import innermost, is_keras_3, keras_of
from hvd._keras.wrappers import pending_passes


class KerasState(VariablesState):
    """An `ObjectState` that also holds a model and its optimizers.

    That is all that `BroadcastGlobalVariablesCallback` sends, and the backward passes that await
    their step. `optimizer` is by default the model's own; any further ones of the model, as in a
    GAN, are kept too. `backend` is ignored. Raises `ValueError` if `model` is not built.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not getattr(model, "built", False):
            problem = "the model is not built. Call it once, or call model.build(input_shape)."
            raise ValueError(explain(type(self).__qualname__, problem))
        self.model = model
        self.backend = backend
        self._optimizer = optimizer
        super().__init__(**kwargs)

    @property
    def optimizer(self) -> Any:
        return self._optimizer or getattr(self.model, "optimizer", None)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def _read(self) -> dict[str, Any]:
        weights = self._weights()
        has_peers = _runtime.is_initialized() and _runtime.size() > 1
        return {
            "model": values.read(keras_of(self.model), weights),
            "extras": list(map(extras.read, extras.layers_of(self.model))),
            "local": [weight.name for weight in self._local_weights() if has_peers],
            **self._read_optimizer(self.optimizer),
            "others": list(map(self._read_optimizer, self._other_optimizers())),
        }

    def _write(self, snapshot: dict[str, Any], is_own: bool = True) -> None:
        """From another rank's snapshot, local weights and their slots stay as they are."""
        weights, layers = self._weights(), extras.layers_of(self.model)
        kept = [] if is_own else self._local_weights()
        self._assign("the model", weights, snapshot["model"], ids_of(kept))
        pairs = [(self.optimizer, snapshot)]
        if "extras" in snapshot:  # which commits of 0.1.0 lack, with the further optimizers
            others = self._other_optimizers()
            self._check_count("the model", "preprocessing layers", layers, snapshot["extras"])
            self._check_count("the model", "further optimizers", others, snapshot["others"])
            extras.write(self.model, layers, snapshot["extras"], kept)
            pairs += zip(others, snapshot["others"], strict=True)
        for optimizer, saved in pairs:
            self._write_optimizer(optimizer, saved, kept)
            passes, pending = pending_passes(optimizer), saved.get("passes")
            # A rank that has taken as many passes as rank 0 has the sums of its own batches.
            if passes and pending and (is_own or passes.save()["taken"] != pending["taken"]):
                passes.restore(pending)

    def _adopt_snapshot(self) -> None:
        self._write(self._snapshot, is_own=False)
        self._snapshot = self._read()

    def _export(self) -> dict[str, Any]:
        """A commit is one rank's, so it gets the average of all ranks' pending passes."""
        optimizers = [self.optimizer, *self._other_optimizers()]
        parts = [self._snapshot, *self._snapshot["others"]]
        for passes, saved in zip(map(pending_passes, optimizers), parts, strict=True):
            if passes and len(set(_collectives.allgather_object(saved["passes"]["taken"]))) == 1:
                passes.share()
                saved["passes"] = passes.save()
        return super()._export()

    def _import(self, contents: dict[str, Any]) -> None:
        if names := contents["variables"].get("local"):
            problem = (
                f"the commit has only one rank's values of the local variables {names}. Resume "
                "from files that each rank saves, and give this job a commit folder of its own."
            )
            raise ValueError(explain("elastic.run", problem))
        super()._import(contents)

    def _shared_values(self) -> list[Any]:
        shared = without(self.model.trainable_weights, ids_of(self._local_weights()))
        return values.read(keras_of(self.model), shared)

    def _weights(self) -> list[Any]:
        return extras.variables_among(self.model.weights)

    def _local_weights(self) -> list[Any]:
        return slots.unreduced([self.optimizer, *self._other_optimizers()], self._weights())

    def _other_optimizers(self) -> list[Any]:
        # Not `model.optimizer`, which `compile` makes up if it is given none.
        known = self.optimizer, getattr(self.model, "optimizer", None)
        return [optimizer for optimizer in optimizers_of(self.model) if optimizer not in known]

    def _read_optimizer(self, optimizer: Any) -> dict[str, Any]:
        keras, unlisted = keras_of(self.model), slots.unlisted(optimizer)
        positions = {id(identity(weight)): index for index, weight in enumerate(self._weights())}
        passes = pending_passes(optimizer)
        return {
            "passes": passes and passes.save(),
            "optimizer": values.read(keras, state_of(optimizer)),
            "stepped": [positions.get(id(identity(v))) for v in self._stepped_by(optimizer)],
            "unlisted": dict(zip(unlisted, values.read(keras, [*unlisted.values()]), strict=True)),
        }

    def _write_optimizer(self, optimizer: Any, saved: dict[str, Any], kept: Sequence[Any]) -> None:
        if optimizer is None:
            self._check_shapes("the optimizer", [], saved["optimizer"])
            return
        arrays, unlisted = saved["optimizer"], saved.get("unlisted", {})
        count = len(state_of(optimizer))
        if count < len(arrays):  # only its first step would build it
            weights = self._weights()
            self._build(optimizer, [weights[i] for i in saved["stepped"] if i is not None])
        elif count > len(arrays):  # the snapshot is from before its first step
            fresh = type(optimizer).from_config(optimizer.get_config())
            self._build(fresh, self._stepped_by(optimizer))
            initial = self._read_optimizer(fresh)
            arrays, unlisted = initial["optimizer"], initial["unlisted"] | unlisted
        skipped = slots.with_slots([optimizer], kept)
        self._assign("the optimizer", state_of(optimizer), arrays, skipped)
        for name, variable in slots.unlisted(optimizer).items():
            if name in unlisted:
                values.write(keras_of(self.model), [variable], [unlisted[name]])

    def _stepped_by(self, optimizer: Any) -> list[Any]:
        if optimizer is None:
            return []
        return variables_stepped_by(optimizer) or slots.weights_built_for(
            optimizer, self._weights()
        )

    def _build(self, optimizer: Any, variables: list[Any]) -> None:
        if not is_keras_3(keras_of(self.model)):
            optimizer = innermost(optimizer)
        build(optimizer, variables or self.model.trainable_variables)

    def _assign(
        self, what: str, variables: Sequence[Any], arrays: Sequence[Any], skipped: set[int]
    ) -> None:
        self._check_count(what, "variables", variables, arrays)
        chosen = [
            i for i, variable in enumerate(variables) if id(identity(variable)) not in skipped
        ]
        variables, arrays = [variables[i] for i in chosen], [arrays[i] for i in chosen]
        self._check_shapes(what, variables, arrays)
        values.write(keras_of(self.model), variables, arrays)
