"""Reads a checkpoint's tokenizer files."""

import os
import re
from pathlib import Path

from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields, read_file
from kdtree_jax.text.disguise import Disguise
from kdtree_jax.text.json_vocabulary import JsonVocabulary, read_control
from kdtree_jax.text.template import ChatTemplate
from kdtree_jax.text.tiktoken_vocabulary import Vocabulary
from kdtree_jax.text.tokenizer import Control, TextVocabulary, Tokenizer

VOCABULARY_FILE = "tiktoken.model"
JSON_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = VOCABULARY_FILE, JSON_FILE, CONFIG_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE
NO_TOKENIZER = f"has no tokenizer ({VOCABULARY_FILE} or {JSON_FILE})"
_NAMED_TOKENS = "bos_token", "eos_token", "pad_token", "unk_token"
_RESERVED_IDS = 256  # for control tokens, right after a tiktoken vocabulary


def read_tokenizer(
    folder: Path, chat_template: str | os.PathLike[str] | None = None
) -> Tokenizer | None:
    """The folder's tokenizer, or None if it has no vocabulary file.

    `chat_template`, a file or a template's text, replaces the folder's own templates.
    """
    vocabulary: TextVocabulary
    if (folder / VOCABULARY_FILE).exists():
        vocabulary = Vocabulary.read(folder / VOCABULARY_FILE)
        config = Fields.read(folder / CONFIG_FILE)
        controls = _more_controls(config, vocabulary, {})
        first = min((control.token_id for control in controls.values()), default=0)
        if first >= (count := len(vocabulary.tokens)) + _RESERVED_IDS:
            problem = f"it has {count:,} tokens, but the control tokens start at {first:,}"
            raise UserError(f"{folder / VOCABULARY_FILE} is cut short: {problem}")
    elif (folder / JSON_FILE).exists():
        vocabulary = JsonVocabulary(folder / JSON_FILE)
        config = Fields.read(folder / CONFIG_FILE, optional=True)
        controls = _more_controls(config, vocabulary, vocabulary.controls)
    elif chat_template is not None:
        raise UserError(f"{folder} {NO_TOKENIZER}, which chat_template needs")
    else:
        return None
    named = _named_tokens(config)
    eos = controls.get(named.get("eos_token", ""))
    if chat_template is None:
        sources = _default_template(folder, config), _tool_template(folder, config)
    else:
        sources = _given_template(chat_template), None
    template, tool_template = (
        None if source is None else ChatTemplate(*source, named, Disguise(controls))
        for source in sources
    )
    eos_token_id = None if eos is None else eos.token_id
    return Tokenizer(vocabulary, controls, eos_token_id, template, tool_template)


def read_named_tokens(folder: Path) -> dict[str, str | None]:
    """Under the keys of the config, such as eos_token."""
    config = Fields.read(folder / CONFIG_FILE, optional=True)
    return dict.fromkeys(_NAMED_TOKENS) | _named_tokens(config)


def _named_tokens(config: Fields) -> dict[str, str]:
    return {key: _token_name(config, key) for key in _NAMED_TOKENS if key in config}


def _more_controls(
    config: Fields, vocabulary: TextVocabulary, known: dict[str, Control]
) -> dict[str, Control]:
    """Adds the tokens that the config places after the vocabulary, and checks its others."""
    added = config.section("added_tokens_decoder", {})
    controls = dict(known)
    for key in added.values:
        if not key.isdecimal():
            raise added.error(key, "must be a token id")
        token = added.section(key)
        token_id = int(key)
        if not (name := token.string("content")):
            raise added.error(key, "has an empty content")
        if token_id >= len(vocabulary.tokens):
            controls[name] = read_control(token, token_id)
        elif (theirs := vocabulary.tokens[token_id]) != name.encode():
            spelled = theirs.decode(errors="replace")
            raise added.error(key, f"is {name!r}, but the vocabulary has {spelled!r} at that id")
    return controls


def _given_template(given: str | os.PathLike[str]) -> tuple[str, str]:
    if not isinstance(given, str | os.PathLike) or not given:
        raise UserError(f"chat_template must be a file or a template's text, got {quote(given)}")
    if isinstance(given, str) and re.search("{[{%]", given):
        return given, "chat_template"
    source, origin = _template_file(Path(given).expanduser())
    if origin.endswith(".json"):  # as transformers' processors and tokenizers store it
        source = Fields.read(Path(origin)).string("chat_template")
    if not re.search("{[{%]", source):
        raise UserError(f"{origin} has no Jinja tag, so it cannot be a chat template")
    return source, origin


def _default_template(folder: Path, config: Fields) -> tuple[str, str] | None:
    """Its source, and the file that holds it."""
    if (path := folder / TEMPLATE_FILE).exists():
        return _template_file(path)
    if "chat_template" not in config:
        return None
    if not isinstance(config.values["chat_template"], list):
        return config.string("chat_template"), config.file
    if (listed := _listed_template(config, "default")) is None:
        raise config.error("chat_template", "lists no template named default")
    return listed


def _tool_template(folder: Path, config: Fields) -> tuple[str, str] | None:
    """The one named tool_use. As in transformers, template files replace the config's list."""
    if (path := folder / TOOL_TEMPLATE_FILE).exists():
        return _template_file(path)
    is_listed = isinstance(config.values.get("chat_template"), list)
    if is_listed and not (folder / TEMPLATE_FILE).exists():
        return _listed_template(config, "tool_use")
    return None


def _template_file(path: Path) -> tuple[str, str]:
    try:
        return read_file(path).decode("utf-8-sig"), str(path)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8") from None


def _listed_template(config: Fields, name: str) -> tuple[str, str] | None:
    for entry in config.sections("chat_template"):
        if entry.string("name") == name:
            return entry.string("template"), config.file
    return None


def _token_name(config: Fields, key: str) -> str:
    as_object = isinstance(config.values[key], dict)
    return config.section(key).string("content") if as_object else config.string(key)
