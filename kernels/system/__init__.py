"""Every call to the operating system that differs between systems."""
