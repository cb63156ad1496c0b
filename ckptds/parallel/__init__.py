"""Threads, processes and transport. They change how fast a stream is made, and nothing else."""
