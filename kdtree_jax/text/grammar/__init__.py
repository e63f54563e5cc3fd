"""Constrained decoding: what an output may say, and which tokens may come next."""
