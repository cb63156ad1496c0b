"""What an element is: nested structure, and leaves as arrays."""
