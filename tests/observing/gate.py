"""Keeping a pipeline stuck for just as long as it takes to be reported."""

import logging
import threading


class Gate(logging.Handler):
    """It opens at the first message that has its `words`, or else soon after someone has begun to wait."""

    words = None
    message = ""

    def __init__(self, path):
        super().__init__()
        self.path = path
        """Exists once the gate is open, for other processes."""
        self.messages = []
        self._opened = threading.Event()
        self._before = None

    def wait(self):
        if self._before is None:
            self._before = len(self.messages)
        assert self._opened.wait(60), self.messages

    def emit(self, record):
        self.messages.append(message := record.getMessage())
        # The first message after the wait began may have been put together before it.
        due = self.words in message if self.words else self._before is not None and self.messages[self._before + 1 :]
        if due and not self._opened.is_set():
            self.message = message
            self.path.touch()
            self._opened.set()

    def __enter__(self):
        logging.getLogger("ckptds").addHandler(self)
        return self

    def __exit__(self, *exception):
        logging.getLogger("ckptds").removeHandler(self)
