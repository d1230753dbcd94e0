"""A planned model in memory: its mapped weights, its buffers, and the launching of its steps."""
