"""What this machine offers: its RAM, its CPUs and the folder for cached files."""
