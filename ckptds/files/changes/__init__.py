"""Files that change in mid-run: finding out how, what `adapt=True` makes of it, and what states remember of it."""
