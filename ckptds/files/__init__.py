"""Sources that read files: one format a module, on shared plumbing."""
