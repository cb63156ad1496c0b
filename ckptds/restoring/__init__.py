"""Going to a saved position: reading a snapshot, comparing pipelines, adapting, and running."""
