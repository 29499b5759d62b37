"""The C kernels. Their source is in csrc/."""
