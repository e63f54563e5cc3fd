"""The callers' side of the engine: it sends requests, and turns their tokens into text."""
