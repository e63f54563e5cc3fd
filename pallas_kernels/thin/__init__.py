"""The product of a matrix and a few tokens, which is the core of the fused layer's kernels."""
