"""The embedded API, the HTTP server and the command line. Private: the public names are in `strata`."""
