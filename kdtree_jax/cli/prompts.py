"""The prompt flags, and how a prompt becomes a request under them."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.images.limits import ImageError
from kdtree_jax.images.sources import find_file
from kdtree_jax.inputs import Prompt
from kdtree_jax.text.album import Album
from kdtree_jax.text.messages import Message, require_unicode, text_messages

DEMO_PROMPT = "def read_config(path):\n"


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", "-p", help="the text; - reads stdin (the demo has a default)")
    add("--prompt-ids", type=token_ids, metavar="1,2,3", help="token ids, used as they are")
    add("--prompts-file", type=Path, metavar="FILE", help="JSON Lines, CSV, or one prompt a line")
    add("--chat", action="store_true", help="talk to a chat model; Ctrl-D ends")
    add_template_flags(group)
    add = group.add_argument
    add("--image", action="append", default=[], metavar="FILE", help="show it; may be repeated")


def add_template_flags(group: Any) -> None:
    """Those that `make_request` reads. `group` is a parser, or one of its groups."""
    group.set_defaults(image=[])  # a batch file's entries bring their own
    add = group.add_argument
    add("--system-prompt", help="needs a chat template")
    add("--ignore-chat-template", action="store_true", help="continue the text as it stands")
    add("--allow-special", action="store_true", help="the text is already templated")
    add("--no-thinking", action="store_true", help="ask a chat model to answer directly")


def token_ids(text: str) -> list[int]:
    """Ids separated by commas or spaces, with or without a list's brackets."""
    inner = text.strip().removeprefix("[").removesuffix("]").strip()
    return [int(item) for item in re.split(r"\s*,\s*|\s+", inner)] if inner else []


def read_prompt(args: argparse.Namespace) -> Prompt:
    if args.prompt_ids is not None:
        return args.prompt_ids
    if args.prompt is None and args.model != "demo":
        raise UserError("give a prompt with --prompt or --prompt-ids")
    text = decode_text(sys.stdin.buffer.read(), "stdin") if args.prompt == "-" else args.prompt
    if text == "":
        raise UserError("the prompt is empty; give some text")
    # Bytes of another encoding arrive as surrogates, which a message would turn into U+FFFD.
    return DEMO_PROMPT if text is None else require_unicode(text, "the prompt")


def read_images(args: argparse.Namespace) -> list[bytes]:
    """The files of `--image` as they are now. A chat keeps them, whatever becomes of the paths."""
    files = []
    for name in args.image:
        try:
            files.append(find_file(name, opens_paths=True).read())
        except ImageError as error:
            raise UserError(f"--image {quote(name)} {error}") from None
    return files


def make_request(
    args: argparse.Namespace, config: EngineConfig, prompt: Prompt, params: SamplingParams
) -> Request:
    """Text goes through the chat template, if the model has one and the user wants it."""
    images = read_images(args)
    as_it_stands = args.ignore_chat_template or args.allow_special
    if isinstance(prompt, str) and not as_it_stands:
        tokenizer = config.inputs.require_tokenizer()
        if tokenizer.has_chat_template:
            if (control := tokenizer.find_control(prompt.lstrip())) and control.start() == 0:
                warnings.warn(
                    f"a prompt starts with the control string {control[0]}, which is encoded as "
                    "text; if the prompt is already templated, pass --allow-special",
                    stacklevel=2,
                )
            return make_chat_request(args, config, [make_turn(prompt, images)], params)
    if args.system_prompt is not None:
        raise UserError("--system-prompt needs a chat template, and none is being applied")
    if images:
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        prompt = {key: prompt, "multi_modal_data": {"image": images}}
    return config.inputs.request(prompt, params, allow_special=args.allow_special)


def make_turn(text: str, images: Sequence[bytes] = ()) -> Message:
    parts = [*({"type": "image", "image": file} for file in images), text]
    return {"role": "user", "content": parts if images else text}


def make_chat_request(
    args: argparse.Namespace,
    config: EngineConfig,
    messages: Sequence[Message],
    params: SamplingParams,
    **chat_options: Any,
) -> Request:
    """A conversation's own system message comes before `--system-prompt`."""
    if args.ignore_chat_template or args.allow_special:
        flag = "--allow-special" if args.allow_special else "--ignore-chat-template"
        raise UserError(f"a conversation needs the chat template; drop {flag}")
    messages = text_messages(messages, album := Album())
    if args.system_prompt is not None and messages[0]["role"] not in ("system", "developer"):
        system = require_unicode(args.system_prompt, "--system-prompt")
        messages.insert(0, {"role": "system", "content": system})
    thinking = not args.no_thinking
    return config.inputs.chat_request(messages, params, thinking, album=album, **chat_options)


def decode_text(data: bytes, where: str) -> str:
    """UTF-8, UTF-16 or UTF-32, told apart as `json` does it."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{where}, line {line}: not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{where} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text
