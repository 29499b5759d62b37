"""Every op in plain torch: the definition that the kernels are tested against."""
