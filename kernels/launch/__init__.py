"""Turns steps into GPU launches: which kernels, specialised how, on what grid."""
