"""Parsing a body takes time and memory in proportion to it. None of this needs an engine."""

import json

import pytest
from pydantic import ValidationError

from kdtree_jax.errors import UserError
from kdtree_jax.server.api.body import Section
from kdtree_jax.server.api.json_size import MAX_CONTAINERS, MAX_VALUES, require_few_values


class Inner(Section):
    names: list[str] | None = None


class Outer(Section):
    labels: dict[str, str] = {}  # noqa: RUF012
    parts: list[Inner] = []  # noqa: RUF012


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": dict.fromkeys("abc", 1)},
        {"parts": [{"names": [1, 2, 3]}] * 3},
        dict.fromkeys("abc", 1),
    ],
)
def test_many_bad_items_make_one_error(fields):
    with pytest.raises(ValidationError) as error:
        Outer.model_validate(fields)
    assert error.value.error_count() == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_values_are_counted_outside_strings_alone(encoding):
    def check(*values):
        # In UTF-16, one byte of the second is a quotation mark.
        text = json.dumps(['\\"\\', "•", *values], ensure_ascii=False)
        require_few_values(text.encode(encoding))

    check('{"a": [1, 2]},' * MAX_VALUES, [0] * (MAX_VALUES - 9), [{}] * 2)
    with pytest.raises(UserError, match="1,000,000 JSON values"):
        check([0] * MAX_VALUES)
    with pytest.raises(UserError, match="100,000 lists and objects"):
        check([[], {}] * (MAX_CONTAINERS // 2))
