"""A schema's grammar, written in this process and matched byte by byte."""

import json

import numpy as np

from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.job import Job, SchemaRule, write

_CLOSING = b'"]},'


class JsonGrammar:
    def __init__(self, schema, *, strict=True, kind=None):
        rule = SchemaRule("value", schema, "the schema", strict, kind)
        written = write(Job('start: value "!"', [rule]))
        self.left_out = written.left_out
        self._matcher = library.byte_matcher(written.lark)

    def accepts_text(self, text):
        ids = [*text.encode(), ord("!")]
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def accepts(self, value):
        return self.accepts_text(json.dumps(value))

    def babble(self, rng, most_bytes=300):
        """A random output, or None if it runs too long. It fails where no byte can follow."""
        matcher = self._matcher.deep_copy()
        output = bytearray()
        while not matcher.is_accepting():
            if len(output) == most_bytes:
                return None
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            choices = np.flatnonzero(bits[:256]).tolist()
            assert choices and not matcher.is_error(), (bytes(output), matcher.get_error()[:200])
            if rng.random() < 0.4:
                choices = [byte for byte in choices if byte in _CLOSING] or choices
            output.append(rng.choice(choices))
            matcher.consume_token(output[-1])
        return output[:-1].decode()
