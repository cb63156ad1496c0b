"""One workload a file: its data, its limit, its form in each library, and the check on what they yield."""
