"""Gives a running engine new weights, and sees that it never runs a mixture of old and new."""

from typing import Any

from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.new_weights import Part, WeightSource, open_new_weights, refuse_rounding
from kdtree_jax.loading.replace import Replacer
from kdtree_jax.loading.stored import with_own_head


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

    def update(self, target: WeightSource | None, drafter: WeightSource | None) -> None:
        if target is None and drafter is None:
            raise UserError("update_weights needs new weights for the target, the drafter or both")
        if drafter is not None and self._declared["drafter"] is None:
            raise UserError("draft has new weights, but no drafter with weights is loaded")
        updates = {
            model: open_new_weights(source, self._declared[model])
            for model, source in {"target": target, "drafter": drafter}.items()
            if source is not None
        }
        if "target" in updates:
            refuse_rounding(updates["target"], self._declared["target"], self._dtypes)
        self._engine.run_when_idle("update_weights", lambda loop: self._apply(loop, updates))

    def _apply(self, loop: EngineLoop, updates: dict[str, Any]) -> None:
        parts = {(model, part) for model, update in updates.items() for part in update.parts}
        loop.scheduler.pool.evict_unused()
        mesh = loop.runner.weights.mesh
        started = False
        try:
            with loop.runner.editing_weights() as arrays:
                for model, update in updates.items():
                    replacer = Replacer(self._declared[model], arrays[model], mesh)
                    for part, value in update.arrays():
                        if not started:  # until now, a failure would have harmed nothing
                            self._unfinished |= parts
                            started = True
                        replacer.replace(part, value)
            self._unfinished -= parts
        finally:
            loop.refusal = self._refusal()
        if loop.refusal is not None:
            raise loop.refusal

    def _refusal(self) -> Exception | None:
        if not self._unfinished:
            return None
        model, part = min(self._unfinished, key=repr)
        return RuntimeError(
            "update_weights failed midway, so the model is a mixture and refuses requests; "
            f"update again with all that the failed call held, such as the {model}'s {part.name}"
        )
