"""Windows' side of kernels/system, for Windows 10 and 11 on x86-64."""
