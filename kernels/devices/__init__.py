"""What runs the kernels: a GPU through its driver and compiler, and the pool of CPU threads."""
