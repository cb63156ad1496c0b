"""A pass that goes on over an old list of files, after `adapt=True` has accepted a new one."""
