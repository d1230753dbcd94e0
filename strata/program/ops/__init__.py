"""The operations that architectures are written in. base.py says what an operation is."""
