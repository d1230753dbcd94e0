"""Linux's side of kernels/system, which WSL2 uses too."""
