"""Turns a model's operations into steps: those of a decode window, and those of a prefill pass."""
