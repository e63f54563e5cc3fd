"""Turns JSON schemas into Lark rules.

llguidance has a converter of its own, but it fixes the order of keys, refuses legal spellings, and
fails as a whole on one keyword. Ours has three stages:

1. `document.py` checks each subschema's keywords, and resolves references.
2. `values.py` multiplies out unions and intersections, which leaves the plain `shapes.py`.
3. `writer.py` writes those as rules.
"""
