"""Trains drafters, and small targets such as the demo."""
