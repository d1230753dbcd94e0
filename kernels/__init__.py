"""CUDA and CPU kernels, and what launches them. Private: the public names are in `strata`."""
