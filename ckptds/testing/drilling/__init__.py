"""The drill: kill a whole training program, restart it, and compare the outcome with an unbroken run's.

conducting   decides which trials to run
running      runs the command once, under a `supervisor` process
watching     turns the writes in the trial's folder into `events`
planning     picks the moments to kill at, from the unbroken run's events
following    compares the batches
contents     compares the files
blaming      puts the differences into words
"""
