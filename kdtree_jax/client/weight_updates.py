"""Gives a running engine new weights, and sees that it never runs a mixture of old and new."""

from concurrent.futures import Future
from os import fspath
from typing import Any, NamedTuple

from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.errors import MixedModelError, UserError, message_of, one_line, quote
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.new_weights import Part, WeightSource, open_new_weights, refuse_rounding
from kdtree_jax.loading.replace import Replacer
from kdtree_jax.loading.stored import with_own_head

MAX_VERSION_LENGTH = 256  # characters


class Update(NamedTuple):
    """New weights whose names, shapes and dtypes fit the loaded models."""

    sources: tuple[Any, Any]  # the target's and the drafter's, as they were given
    readers: dict[str, Any]  # by model
    version: str | None


class WeightUpdates:
    def __init__(self, engine: Engine, blueprint: Blueprint, *, has_own_head: bool) -> None:
        self._engine = engine
        has_weights = blueprint.draft_source is not None
        self._declared: dict[str, Any] = {
            "target": with_own_head(blueprint.target) if has_own_head else blueprint.target,
            "drafter": blueprint.drafter if has_weights else None,
        }
        loaded = named_parameters(engine.loop.runner.weights.target)
        self._dtypes = {name: weight.dtype for name, weight in loaded.items()}
        self._unfinished: set[tuple[str, Part]] = set()  # all that failed updates meant to replace
        self._target_updates = 0
        engine.name_task("update_from_disk", self._open_and_replace)

    def open(
        self, target: WeightSource | None, drafter: WeightSource | None, version: str | None = None
    ) -> Update:
        """It changes nothing, and requests run meanwhile."""
        is_a_name = isinstance(version, str) and 0 < len(version) <= MAX_VERSION_LENGTH
        if version is not None and not is_a_name:
            wanted = f"a string of 1 to {MAX_VERSION_LENGTH} characters"
            raise UserError(f"the weights' version must be {wanted}, got {quote(version)}")
        if target is None and drafter is None:
            raise UserError("update_weights needs new weights for the target, the drafter or both")
        if drafter is not None and self._declared["drafter"] is None:
            raise UserError("draft has new weights, but no drafter with weights is loaded")
        readers = {
            model: open_new_weights(source, self._declared[model])
            for model, source in {"target": target, "drafter": drafter}.items()
            if source is not None
        }
        if "target" in readers:
            refuse_rounding(readers["target"], self._declared["target"], self._dtypes)
        return Update((target, drafter), readers, version)

    def apply(self, update: Update, *, on_every_host: bool = True) -> Future[str | UserError]:
        """Gives the new version. Without `on_every_host` the sources are folders, which every host
        opens for itself. If one cannot, that error is the result, and nothing has changed."""
        if on_every_host or self._engine.hosts.job is None:
            name = f"update_weights {update.version}"
            return self._engine.run_task(name, lambda loop: self._replace(loop, update))
        folders = (source and fspath(source) for source in update.sources)
        arguments = *folders, update.version
        return self._engine.run_named("update_from_disk", *arguments, on_every_host=False)

    def _open_and_replace(self, loop: EngineLoop, *arguments: Any) -> str | UserError:
        """It returns a host's problem, since an error in a task would end the job."""
        problem = None
        try:
            update = self.open(*arguments)
        except Exception as error:
            problem = one_line(message_of(error), 800)
        problems = self._engine.hosts.gather(problem, self._engine.inbox.check)
        for process, problem in enumerate(problems):
            if problem is not None:
                return UserError(f"process {process}: {problem}")
        return self._replace(loop, update)

    def _replace(self, loop: EngineLoop, update: Update) -> str:
        readers = update.readers
        parts = {(model, part) for model, reader in readers.items() for part in reader.parts}
        loop.forget_prefixes()
        mesh = loop.runner.weights.mesh
        started = False
        try:
            with loop.runner.editing_weights() as arrays:
                for model, reader in readers.items():
                    replacer = Replacer(self._declared[model], arrays[model], mesh)
                    for part, value in reader.arrays():
                        if not started:  # until now, a failure would have harmed nothing
                            self._unfinished |= parts
                            started = True
                        replacer.replace(part, value)
            self._unfinished -= parts
        finally:
            loop.refusal = self._refusal()
        if "target" in readers:  # a drafter changes no token
            self._target_updates += 1
            loop.ledger.weight_version = str(self._target_updates)
        loop.ledger.weight_version = update.version or loop.ledger.weight_version
        if loop.refusal is not None:  # this call's weights are in, but an earlier one's are not
            raise loop.refusal
        return loop.ledger.weight_version

    def _refusal(self) -> MixedModelError | None:
        if not self._unfinished:
            return None
        model, part = min(self._unfinished, key=repr)
        return MixedModelError(
            "update_weights failed midway, so the model is a mixture and refuses requests; "
            f"update again with all that the failed call held, such as the {model}'s {part.name}"
        )
