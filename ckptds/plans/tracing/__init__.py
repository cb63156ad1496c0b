"""A plan that notes which records each element is made of. Elements and snapshots stay as they are."""
