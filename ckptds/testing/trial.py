"""One history of moves on a subject. Each is compared with the unbroken stream, and written down as code."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn, Self

from ckptds.portable import resume
from ckptds.state.wrapping import functions_of
from ckptds.testing.drivers import Driver, warnings_as_errors
from ckptds.testing.records import END, PASS_END, Record, contrast, record
from ckptds.testing.subject import PASSES, Fault, Subject
from ckptds.testing.verdicts import verdict

_READ = re.compile(r"(?:for _ in range\((\d+)\): )?next\(it\)")


@dataclass
class Saved:
    number: int
    position: int
    state: Any
    """The very object that the subject gave."""
    written: Any
    """The state through the subject's transport, at the time of saving. None if it is bytes already."""
    content: Record
    restored: bool = False


class Trial:
    """`position` counts in `subject.expected`, where the end of a loader's pass takes a place too."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.expected = subject.expected
        self.lines: list[str] = []
        self.saves = self.restores = 0
        self.break_point: int | None = None
        self.hint = ""
        self._use(subject.open())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.driver.close()

    def _use(self, driver: Driver, line: str = "") -> None:
        self.driver, driver.lines = driver, self.lines
        self.lines.append(line or driver.make_line)
        self.position, self.just_restored = 0, False

    def renew(self) -> None:
        """Go on with a newly built iterator."""
        self.driver.close()
        self._use(self.subject.open())

    # Moves.

    def read(self, count: int) -> None:
        """Read up to `count` elements: fewer where the stream goes on past what is known. An end counts as one."""
        for _ in range(count):
            if self.position == len(self.expected):
                return
            self._read_one()

    def read_to(self, position: int) -> None:
        while self.position < position:
            self._read_one()

    def finish(self) -> None:
        """Read all that is known, and ask twice at the end."""
        self.read_to(self.subject.last)
        self.read(2)

    def _read_one(self) -> None:
        driver, expected = self.driver, self.expected
        try:
            driver.begin()
            found = driver.next()
        except Exception as error:
            self.lines.append("next(it)")
            self.fail(f"at element {self._index()}, next raised {error!r}.", error)
        lenient, self.just_restored = self.just_restored and driver.is_loader, False
        if lenient and found is PASS_END and self.position and expected[self.position - 1] is PASS_END:
            self.lines.append("next(it, None)")  # It stands at the end of the earlier pass, which is the same place.
            driver.next_pass(driver.passes)
            return self._read_one()
        if lenient and found is not PASS_END and expected[self.position] is PASS_END:
            if self.position == self.subject.last:  # It has gone on to a pass of which nothing is known.
                self.position += 1
                return None
            if found == expected[self.position + 1]:
                self.position += 1
                driver.passes += 1
        if found != expected[self.position]:
            self._differs(found)
        if found is END or found is PASS_END:
            self.lines.append("next(it, None)")
        elif again := _READ.fullmatch(self.lines[-1]):
            self.lines[-1] = f"for _ in range({int(again[1] or 1) + 1}): next(it)"
        else:
            self.lines.append("next(it)")
        self.position += found is not END
        if found is PASS_END:
            driver.next_pass(driver.passes + 1)
        return None

    def advance(self, count: int) -> None:
        """Skip elements, with `advance` where the subject is ours."""
        left = max(self.subject.last - self.position, 0)
        if not self.driver.is_ours:
            return self.read(count)
        count = count if self.subject.ends else min(count, left)
        with self._move(f"it.advance({count})"):
            passed = self.driver.owner.advance(count)
        if passed != min(count, left):
            self.lines[-1] = f"assert it.advance({count}) == {min(count, left)}"
            self.fail(f"at element {self.position}, advance({count}) passed {passed} elements, not {min(count, left)}.")
        self.position += passed
        return self._check_position()

    def save(self, *, standalone: bool = False) -> Saved:
        self.saves += 1
        if not self.restores:
            self.break_point = self.position
        name, transport, written = f"state{self.saves}", self.subject.transport, None
        with self._move(f"{name} = {self.driver.save_call}({'standalone=True' if standalone else ''})"):
            state = self.driver.owner.save_state(standalone=True) if standalone else self.driver.source.get_state()
        if type(state) is not bytes:
            with self._move(f"file{self.saves} = {transport.dump_name}({name})"):
                written = transport.dump(state)
        return Saved(self.saves, self.position, state, written, record(state))

    def restore(self, saved: Saved, *, from_file: bool = True) -> None:
        """Restore what was written when the state was saved, or else the state object itself."""
        driver, transport = self.driver, self.subject.transport
        self.break_point, self.hint = saved.position, ""
        self.restores += 1
        argument, state = f"state{saved.number}", saved.state
        if from_file and saved.written is not None:
            argument, state = f"{transport.load_name}(file{saved.number})", transport.load(saved.written)
            if (back := record(state)) != saved.content:
                self.hint = f"The state came back changed from {transport.module}: {contrast(saved.content, back)}."
        elif record(state) != saved.content:
            self.hint = "The state object has changed since it was saved: " + (
                "a restore changed it, or went on using its memory. Copy it in the restore."
                if saved.restored
                else "it shares memory with the running iterator. Copy it in the save."
            )
        saved.restored |= not from_file
        passes = self.expected[: saved.position].count(PASS_END) if driver.is_loader else 0
        if passes != driver.passes:
            driver.next_pass(passes)
        # A first restore skips the witness, whose warning would say less about a fault than the elements do.
        options = {"verify": False} if driver.is_ours and self.restores == 1 else {}
        with self._move(f"{driver.restore_call}({argument}{', verify=False' * len(options)})"):
            driver.restore(state, **options)
        self.position, self.just_restored = saved.position, True
        self._check_position()

    def resume(self, saved: Saved) -> None:
        """Go on with an iterator made from a standalone state alone."""
        self.break_point = saved.position
        functions = [function for function, _ in functions_of(self.subject.ds_fn()._stage)]
        line = f"it = ckptds.resume(state{saved.number}{', functions=[...]' if functions else ''})"
        with self._move(line), warnings_as_errors():
            iterator = resume(saved.state, functions=functions)
        self.driver.close()
        self._use(Driver(iterator), self.lines.pop())
        self.position = saved.position
        self._check_position()

    def reset(self) -> None:
        """Go back to the start: with the subject's `reset` if it has one, else with a new object's state."""
        if self.driver.can_reset:
            with self._move("it.reset()"):
                self.driver.owner.reset()
            self.position, self.hint = 0, ""
            return self._check_position()
        used, name = self.driver, self.driver.name
        self.lines.append(f"used = {name}")
        self._use(self.subject.open())
        try:
            start = self.save()
        finally:
            self.driver.close()
            self.driver = used
        self.lines.append(f"{name} = used")
        return self.restore(start)

    # Failures.

    @contextlib.contextmanager
    def _move(self, line: str) -> Iterator[None]:
        self.lines.append(line)
        try:
            yield
        except Warning as warning:
            self.fail(f"`{line}` warned, though the pipeline is the same: {warning}", warning)
        except Exception as error:
            self.fail(f"`{line}` raised {error!r}.", error)

    def _check_position(self) -> None:
        if self.driver.is_ours and self.driver.owner.position != self.position:
            self.lines.append(f"assert it.position == {self.position}")
            self.fail(f"position is {self.driver.owner.position}, not {self.position}.")

    def _index(self) -> int:
        return self.position - self.expected[: self.position].count(PASS_END)

    def _differs(self, found: Record) -> NoReturn:
        lines, driver, following = [*self.lines], self.driver, [found]
        if found is PASS_END:
            driver.next_pass(driver.passes + 1)
        if found is not END and driver.passes < PASSES:
            with contextlib.suppress(Exception):  # What came before an error is enough to judge by.
                following.extend(islice(driver.records(PASSES), self._patience()))
        self.lines[:] = [*lines, f"verify_next(it, ds_fn, position={self.position})"]
        difference = contrast(self.expected[self.position], found)
        judged = verdict(self.expected, self.position, following)
        self.fail(f"element {self._index()} differs: {difference}.\n{judged}")

    def _patience(self) -> int:
        """How far to read a stream that has gone wrong. Past what is known, an endless one may never give more."""
        return 2 * len(self.expected) if self.expected[-1] in (END, PASS_END) else self.subject.last - self.position

    def fail(self, text: str, cause: BaseException | None = None) -> NoReturn:
        text = f"{text}\n{self.hint}" if self.hint else text
        raise Fault(text, break_point=self.break_point, lines=self.lines) from cause
