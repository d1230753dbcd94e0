"""A model's forward pass as data: operations record steps over buffers that have no address yet."""
