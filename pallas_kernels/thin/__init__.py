"""The product of a matrix and up to 64 tokens, which is the core of the fused layer's kernels."""
