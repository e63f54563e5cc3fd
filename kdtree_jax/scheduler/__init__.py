"""Sequences, pages and the prefix cache: which request gets what in each step."""
