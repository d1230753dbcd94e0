"""Everything that is decided before anything large is allocated."""
