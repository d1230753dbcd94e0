"""The embedded async API, on which the HTTP server and the command line are built."""
