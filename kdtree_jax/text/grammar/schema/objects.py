"""Writes an object whose keys may come in any order.

A rule's 64-bit parameter has a bit for each key that has come, so the grammar stays as small as the
schema. If the schema limits the number of keys, the top bits count the optional ones.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from kdtree_jax.text.grammar.schema.lark import Lark, either, repeated

_BITS = 64
_ALWAYS = "true"


class Member(NamedTuple):
    key: str  # a terminal
    value: str  # a terminal or a rule

    def __str__(self) -> str:
        return f"{self.key} COLON {self.value}"


class Members(NamedTuple):
    required: Sequence[Member]
    optional: Sequence[Member]
    others: Sequence[Member]  # whose keys are not listed, and may repeat
    fewest: int
    most: int | None


def object_body(lark: Lark, members: Members) -> str:
    required, optional, others, fewest, most = members
    if most is not None and most == len(required):
        optional = others = ()
    if most is not None and not others and most >= len(required) + len(optional):
        most = None
    options = ['OPEN_OBJECT "}"'] if not required and not fewest else []
    if required or optional:
        extra = _Count(max(fewest - len(required), 0), most and most - len(required))
        options.append(f"OPEN_OBJECT {_any_order(lark, required, optional, others, extra)}")
    elif others:
        member = lark.rule(either(map(str, others)))
        more = repeated(f"(COMMA {member})", max(fewest - 1, 0), most and most - 1)
        options.append(f"OPEN_OBJECT {member} {more} CLOSE_OBJECT")
    return either(options)


class _Count(NamedTuple):
    """The limits on the number of members that are not required."""

    fewest: int
    most: int | None

    @property
    def bits(self) -> int:
        return max(self.fewest, self.most or 0).bit_length()

    @property
    def field(self) -> str:
        return f"[{_BITS - self.bits}:{_BITS}]"


def _any_order(
    lark: Lark,
    required: Sequence[Member],
    optional: Sequence[Member],
    others: Sequence[Member],
    extra: _Count,
) -> str:
    """Where bits run out, optional keys go without, and required ones come a group at a time."""
    room = _BITS - extra.bits
    spare = max(room - len(required), 0)
    repeatable = [*others, *optional[spare:]]
    other = lark.rule(either(map(str, repeatable))) if repeatable else None
    groups = list(batched(required, room)) or [()]
    following = None
    for group in reversed(groups):
        following, first_member = _group(lark, group, optional[:spare], other, extra, following)
    return first_member


def _group(
    lark: Lark,
    required: Sequence[Member],
    optional: Sequence[Member],
    other: str | None,
    extra: _Count,
    following: str | None,
) -> tuple[str, str]:
    """Returns the name of the rule for a member and all after it, and the way into the first one.

    `following` is that name for the next group, if there is one.
    """
    name = lark.reserve()
    member, after, counted = f"{name}_member", f"{name}_after", f"{name}_counted"
    tracked = len(required) + len(optional)
    has_required = f"is_ones([0:{len(required)}])" if required else _ALWAYS
    has_room = _ALWAYS if extra.most is None else f"lt({extra.field}, {extra.most})"
    has_enough = f"ge({extra.field}, {extra.fewest})" if extra.fewest else _ALWAYS

    choices = [
        _if(f"{each} {after}::set_bit({bit})", f"bit_clear({bit})")
        for bit, each in enumerate(required)
    ]
    choices += [
        _if(
            f"{each} {counted if extra.bits else after}::set_bit({bit})",
            f"bit_clear({bit})",
            has_room,
        )
        for bit, each in enumerate(optional, len(required))
    ]
    can_add = f"not(is_ones([0:{tracked}]))"
    run = ""
    if extra.bits:
        # Without a condition, llguidance would take this rule for an alias, and lose the incr.
        lark.define(f"{counted}::_", f"{after}::incr({extra.field}) %if ge({extra.field}, 0)")
        if other:
            choices.append(_if(f"{other} {counted}::_", has_room))
        optional_fits = has_room if other else f"and({has_room}, {can_add})"
        can_add = f"or(not({has_required}), {optional_fits})"
    elif other:
        run = f"(COMMA {other})* "  # a recursion for each would slow the parser down in a long run

    # A comma is allowed only if a member can follow it.
    if following:
        keep_count = (1 << _BITS) - (1 << (_BITS - extra.bits))
        endings = [
            _if(f"{run}COMMA {member}::_", f"not({has_required})"),
            _if(f"{run}COMMA {following}::bit_and({keep_count:#x})", has_required),
        ]
    else:
        endings = [
            _if(f"{run}COMMA {member}::_", can_add),
            _if(f"{run}CLOSE_OBJECT", has_required, has_enough),
        ]
    lark.define(f"{member}::_", either(choices))
    lark.define(f"{after}::_", either(endings))
    return member, f"({member}::0x0 | {other} {after}::0x0)" if run else f"{member}::0x0"


def _if(option: str, *conditions: str) -> str:
    match [condition for condition in conditions if condition != _ALWAYS]:
        case [condition]:
            return f"{option} %if {condition}"
        case [first, second]:
            return f"{option} %if and({first}, {second})"
    return option
