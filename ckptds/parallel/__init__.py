"""Threads, processes and transport. They change how fast a stream is made, and nothing else.

A **pool** runs jobs on threads, each of which may drive a **worker** process. A **producer** is a job that reads a
stage ahead into a queue. A **task** is a job that computes a map's function for a run of elements.
"""
