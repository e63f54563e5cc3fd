"""`LLM`, `load`, the flags and the docs all have the options that `Options` declares."""

import argparse
import inspect
import pydoc
import re

import numpy as np
import pytest

from kdtree_jax import LLM, load
from kdtree_jax.cli import model_flags
from kdtree_jax.options import DECLARATIONS, Options
from tests.support import commands


def test_the_docs_list_every_option_and_no_other():
    page = (commands.ROOT / "docs/usage.md").read_text()
    table = page.split("| Argument | Default | Meaning |")[1].split("\n\n")[0]
    first_cells = "".join(re.findall(r"^\|(.*?)\|", table, re.M))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(DECLARATIONS)


def test_help_shows_each_option_in_the_signature_and_with_its_meaning():
    assert list(inspect.signature(LLM).parameters) == list(DECLARATIONS)
    text = " ".join(pydoc.plain(pydoc.render_doc(LLM)).replace("|", "").split())
    assert "max_num_seqs: int = 32" in text
    assert "max_num_seqs: the most requests that run at once." in text
    assert "dtype: bfloat16" in load.__doc__
    assert "max_num_seqs" not in load.__doc__


def test_flags_give_the_same_options():
    parser = argparse.ArgumentParser()
    model_flags.add_model_flags(parser)
    assert model_flags.read_options(parser.parse_args([])) == Options()
    typed = "--tree-budget 3 --no-enable-prefix-caching --draft-causal --draft-rope-amplitude 1.5"
    assert model_flags.read_options(parser.parse_args(typed.split())) == Options(
        tree_budget=3, enable_prefix_caching=False, draft_causal=True, draft_rope_amplitude=1.5
    )


def test_numpy_values_become_pythons_own():
    options = Options(max_num_seqs=np.int64(2), context_parallel=np.True_)
    assert (type(options.max_num_seqs), type(options.context_parallel)) == (int, bool)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_num_seqs", None), ("tree_budget", "7"), ("dtype", "int8"), ("draft_causal", "false")],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        LLM(**{name: value})


@pytest.mark.parametrize(("function", "name"), [(LLM, "budget"), (load, "tree_budget")])
def test_an_unknown_option_is_refused(function, name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        function(**{name: 3})
