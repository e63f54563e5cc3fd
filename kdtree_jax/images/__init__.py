"""From an image's file to the patches that a vision tower takes. No JAX."""
