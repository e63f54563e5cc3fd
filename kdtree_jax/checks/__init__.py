"""What `python -m kdtree_jax.check` asks of a machine. Each module yields `Finding`s."""
