"""States and datasets as blobs: layout, wrapping, merging, describing and storing."""
