"""Runs a checkpoint's own chat template, in a sandbox."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kdtree_jax.errors import UserError, one_line
from kdtree_jax.text.disguise import Disguise, to_json

_FAILURES = jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError


class ChatTemplate:
    def __init__(
        self, source: str, origin: str, variables: Mapping[str, str], disguise: Disguise
    ) -> None:
        self.source = source
        self.disguise = disguise
        self._origin = origin
        environment = _Sandbox(disguise)
        # The names that templates written for transformers count on.
        environment.globals.update(variables, tools=None, documents=None)
        environment.globals.update(raise_exception=_raise_exception)
        try:
            tree = environment.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name)}  # that it mentions
            self.constants = {node.value for node in tree.find_all(nodes.Const)}
            self._template = environment.from_string(_compare_real_text(tree, environment))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{origin}, line {error.lineno}: {error.message}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except _FAILURES as error:
            reason = one_line(self.disguise.reveal(str(error)), 200)  # it may quote a message
            raise UserError(f"the chat template in {self._origin} failed: {reason}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """Its string methods see through the disguise."""

    def __init__(self, disguise: Disguise) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._disguise = disguise
        self.filters["tojson"] = to_json  # Jinja's own escapes HTML and takes no separators
        self.filters["replace"] = self._replace
        self.filters["real_text"] = self._real_text

    # Kimi's template reads each message with `get` several times. That is always safe, and the
    # sandbox's checks of it would take a third of the time of rendering many short turns.
    def is_safe_attribute(self, owner: Any, name: str, value: Any) -> bool:
        return _is_dict_get(owner, name) or super().is_safe_attribute(owner, name, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if _is_dict_get(owner, getattr(function, "__name__", "")):
            return function(*args)
        if isinstance(owner, str):
            args = owner, function.__name__, *args
            function = self._disguise.call_method
        return super().call(context, function, *args, **kwargs)

    def _replace(self, text: Any, old: Any, new: Any, count: int = -1) -> str:
        return self._disguise.call_method(str(text), "replace", str(old), str(new), count)

    def _real_text(self, value: Any) -> Any:
        return self._disguise.reveal(value)


def _is_dict_get(owner: Any, name: str) -> bool:
    return type(owner) is dict and name == "get"


def _compare_real_text(tree: nodes.Template, environment: jinja2.Environment) -> nodes.Template:
    """Rewrites `a in b` as `a | real_text in b | real_text`, and so every other comparison."""
    for node in list(tree.find_all((nodes.Compare, nodes.Operand))):
        assert isinstance(node, nodes.Compare | nodes.Operand)
        node.expr = nodes.Filter(node.expr, "real_text", [], [], None, None, lineno=node.lineno)
    tree.set_environment(environment)
    return tree


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it on instances)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
