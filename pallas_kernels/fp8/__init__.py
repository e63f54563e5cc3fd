"""MLA's cache entries in FP8: `rows.py` is the format, and `tiles.py` reads it in a kernel."""
