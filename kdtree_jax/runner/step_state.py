"""The part of the device's state that each step is given. Every array adds to a dispatch."""

from typing import Any

from kdtree_jax.decode.state import Rows
from kdtree_jax.decode.weights import Caches
from kdtree_jax.runner.buckets import Mode
from kdtree_jax.runner.masked_steps import CommitStep, DraftStep, Step, VerifyStep
from kdtree_jax.runner.steps import (
    CopyStep,
    DecodeStep,
    DeviceState,
    PrefillStep,
    RewindStep,
    ScoreStep,
    StartStep,
    with_fields_of,
)

_NOTHING: Any = None
_NO_CACHES = Caches((), ())


def needed_by(step: Step, state: DeviceState) -> DeviceState:
    def for_a_round(caches: Caches, mode: Mode = Mode.GREEDY) -> DeviceState:
        return DeviceState(caches, with_fields_of(mode, state.slots), _NOTHING)

    match step:
        case PrefillStep():
            return state._replace(slots=_NOTHING)
        case ScoreStep():
            return state._replace(caches=_NO_CACHES, slots=_NOTHING)
        case CopyStep():
            return state._replace(slots=_NOTHING, hidden=_NOTHING)
        case StartStep():
            return state._replace(caches=_NO_CACHES)
        case DecodeStep():
            return for_a_round(state.caches, step.batch.mode)
        case RewindStep():
            return for_a_round(_NO_CACHES)
        case DraftStep():
            return for_a_round(state.caches._replace(target=()))
        case VerifyStep():
            return for_a_round(state.caches._replace(drafter=()))
        case CommitStep():
            return for_a_round(state.caches, step.mode)


def updated(state: DeviceState, part: DeviceState) -> DeviceState:
    """Puts what a step returned back beside what `needed_by` left out."""

    def newer(old: Any, new: Any) -> Any:
        return old if new is None else new

    slots = state.slots if part.slots is None else Rows(*map(newer, state.slots, part.slots))
    caches = Caches(
        part.caches.target or state.caches.target, part.caches.drafter or state.caches.drafter
    )
    return DeviceState(caches, slots, newer(state.hidden, part.hidden))
