"""File I/O, local and remote. It knows nothing of stages."""
