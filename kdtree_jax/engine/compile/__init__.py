"""Compiles programs ahead of their first call, and keeps them on disk."""
