"""A small pipeline written by hand, which resumes exactly, and its twins that each have one fault planted in them."""

import copy
import random


class Sound:
    """Two shuffled epochs of six numbers, through a shuffle buffer."""

    epochs, size, room = 2, 6, 3

    def __init__(self, seed=0):
        self.seed = seed
        self.epoch = self.index = 0
        self.buffer = []
        self.rng = random.Random(seed)

    def order(self):
        return random.Random(f"{self.seed} {self.epoch}").sample(range(self.size), self.size)

    def refill(self):
        while len(self.buffer) < self.room and self.epoch < self.epochs:
            self.buffer.append(100 * self.epoch + self.order()[self.index])
            self.epoch, self.index = divmod(self.epoch * self.size + self.index + 1, self.size)

    def __iter__(self):
        return self

    def __next__(self):
        self.refill()
        if not self.buffer:
            raise StopIteration
        return self.buffer.pop(self.rng.randrange(len(self.buffer)))

    def state_dict(self):
        return {"at": (self.epoch, self.index), "buffer": list(self.buffer), "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.epoch, self.index = state["at"]
        self.buffer = list(state["buffer"])
        self.rng.setstate(state["rng"])


class ForgetsTheEpoch(Sound):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"at": (0, state["at"][1])})


class RepeatsAnEpochAtItsEdge(Sound):
    def state_dict(self):
        at_the_edge = (self.epoch, self.index) == (1, 0)
        return super().state_dict() | ({"at": (0, 0)} if at_the_edge else {})


class StartsAgainOnceExhausted(Sound):
    exhausted = False

    def __next__(self):
        self.exhausted = self.epoch == self.epochs and not self.buffer
        return super().__next__()

    def state_dict(self):
        return Sound(self.seed).state_dict() if self.exhausted else super().state_dict()


class CountsOnlySinceTheRestore(Sound):
    """It resumes by replay, which is right the first time."""

    count = 0

    def __next__(self):
        element = super().__next__()
        self.count += 1
        return element

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.__init__(self.seed)
        for _ in range(state["count"]):
            next(self)
        self.count = 0


class RestoresLazily(Sound):
    """A save straight after a restore gives the position from before it."""

    pending = None

    def __next__(self):
        if self.pending:
            super().load_state_dict(self.pending)
            self.pending = None
        return super().__next__()

    def load_state_dict(self, state):
        self.pending = state


class KeepsItsBufferWhenUsed(Sound):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"buffer": self.buffer + state["buffer"]})


class StaysExhausted(Sound):
    done = False

    def __next__(self):
        if self.done or (self.epoch == self.epochs and not self.buffer):
            self.done = True
            raise StopIteration
        return super().__next__()


class IgnoresARestoreAfterASave(Sound):
    started = False

    def __next__(self):
        self.started = False
        return super().__next__()

    def state_dict(self):
        self.started = (self.epoch, self.index) == (0, 0)
        return super().state_dict()

    def load_state_dict(self, state):
        if not self.started:
            super().load_state_dict(state)


class ForgetsItsGenerator(Sound):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"rng": random.Random(self.seed).getstate()})


class DropsItsBuffer(Sound):
    def state_dict(self):
        return super().state_dict() | {"buffer": []}


class DropsItsBufferWhileDraining(Sound):
    def state_dict(self):
        return super().state_dict() | ({"buffer": []} if self.epoch == self.epochs else {})


class SavesItsLiveBuffer(Sound):
    def state_dict(self):
        return super().state_dict() | {"buffer": self.buffer}


class UsesTheCallersBuffer(Sound):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.buffer = state["buffer"]


class TakesTheStateApart(Sound):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        del state["rng"]


class MovesWhenSaved(Sound):
    def state_dict(self):
        state = super().state_dict()
        self.rng.random()
        return state


class ChangesTheTypeOfWhatItHolds(Sound):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"buffer": map(float, state["buffer"])})


class SavesAnObjectsAddress(Sound):
    """Its state means something only while it stays in memory."""

    EMPTY = object()

    def state_dict(self):
        return super().state_dict() | {"held": self.EMPTY}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.buffer += [] if state["held"] is self.EMPTY else [None]


class SavesWhereItHasReadAhead(Sound):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.queue = []

    def __next__(self):
        while len(self.queue) < 2 and (self.buffer or self.epoch < self.epochs):
            self.queue.append(super().__next__())
        return self.queue.pop(0) if self.queue else super().__next__()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.queue = []


class SoundWithReadAhead(SavesWhereItHasReadAhead):
    def state_dict(self):
        return super().state_dict() | {"queue": list(self.queue)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.queue = list(state["queue"])


class SoundByReplay(CountsOnlySinceTheRestore):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["count"]


class SoundWithReset(Sound):
    def reset(self):
        self.__init__(self.seed)


class ResetsToTheRestoredPosition(SoundWithReset):
    origin = None

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.origin = copy.deepcopy(state)

    def reset(self):
        self.load_state_dict(self.origin) if self.origin else super().reset()


class SoundLoader:
    """Iterable, but no iterator: each pass is an epoch."""

    def __init__(self):
        self.epoch = self.index = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(5), 5)
        while self.index < 5:
            self.index += 1
            yield order[self.index - 1]
        self.epoch, self.index = self.epoch + 1, 0

    def get_state(self):
        return [self.epoch, self.index]

    def set_state(self, state):
        self.epoch, self.index = state


class LoaderThatSkipsInEveryLaterPass(SoundLoader):
    skip = 0

    def __iter__(self):
        self.index = self.skip
        return super().__iter__()

    def set_state(self, state):
        super().set_state(state)
        self.skip = self.index


class LoaderThatForgetsTheEpoch(SoundLoader):
    def set_state(self, state):
        super().set_state([0, state[1]])


SOUND = [Sound, SoundWithReadAhead, SoundByReplay, SoundWithReset, SoundLoader]

# Each fault, with the core check that is there for it.
FAULTY = {
    ForgetsTheEpoch: "verify_fully_used_iterator",
    RepeatsAnEpochAtItsEdge: "verify_every_break",
    StartsAgainOnceExhausted: "verify_exhausted_iterator",
    CountsOnlySinceTheRestore: "verify_multiple_breaks",
    RestoresLazily: "verify_save_after_restore",
    KeepsItsBufferWhenUsed: "verify_restore_into_used_iterator",
    StaysExhausted: "verify_restore_into_used_iterator",
    IgnoresARestoreAfterASave: "verify_save_after_restore",
    ForgetsItsGenerator: "verify_every_break",
    DropsItsBuffer: "verify_every_break",
    DropsItsBufferWhileDraining: "verify_every_break",
    SavesItsLiveBuffer: "verify_save_does_not_disturb",
    UsesTheCallersBuffer: "verify_restore_twice",
    TakesTheStateApart: "verify_restore_twice",
    MovesWhenSaved: "verify_save_does_not_disturb",
    ChangesTheTypeOfWhatItHolds: "verify_every_break",
    SavesAnObjectsAddress: "verify_unused_iterator",
    SavesWhereItHasReadAhead: "verify_every_break",
    ResetsToTheRestoredPosition: "verify_reset_restored_iterator",
    LoaderThatSkipsInEveryLaterPass: "verify_every_break",
    LoaderThatForgetsTheEpoch: "verify_exhausted_iterator",
}
