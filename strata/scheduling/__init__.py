"""Scheduling policy: which sequences run, their KV pages, the prefix store and speculative drafts."""
