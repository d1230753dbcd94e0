"""Model files: finding, downloading, converting and reading them."""
