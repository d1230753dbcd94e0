"""Proves a card on a loaded model: each of its kernels against the CPU library, then the doorbell and a fetch."""
