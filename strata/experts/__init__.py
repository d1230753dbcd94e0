"""Expert placement policy: which experts are in VRAM or RAM, and who computes the others."""
