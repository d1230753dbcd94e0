"""What the steps of kernels/ops need to turn themselves into GPU launches."""
