"""Draws `bench round`'s times and floors against the budget. matplotlib is optional."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kdtree_jax.errors import UserError

_SUFFIXES = ".svg", ".png", ".pdf"


def check_can_draw(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise UserError("--plot needs matplotlib; install it")
    if path.suffix not in _SUFFIXES or not path.parent.is_dir():
        raise UserError(f"--plot must name a {', '.join(_SUFFIXES)} file in a folder that exists")


def draw(rows: Mapping[int, Mapping[str, Any]], title: str, path: Path) -> None:
    """`rows` are the table's, by budget."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    budgets = sorted(rows)
    axes = figure.subplots()
    for column, label, style in ("ms", "Round", "o-"), ("floor", "Memory floor", "s--"):
        axes.plot(budgets, [rows[budget][column] for budget in budgets], style, label=label)
    axes.set(title=title, xlabel="Tree budget (0 is plain decoding)", ylabel="Milliseconds")
    axes.set(xticks=budgets, ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        metadata = {"Creator": None, "Date": None} if path.suffix == ".svg" else None
        figure.savefig(path, metadata=metadata)
