"""The product of a matrix and up to a few hundred tokens, on Hopper's `wgmma`."""
