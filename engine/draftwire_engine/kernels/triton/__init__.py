"""The Triton kernels. Nothing outside this package imports triton."""
