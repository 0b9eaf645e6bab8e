"""What is wrong at present. A fault is logged as it begins and as it ends, and not at every poll between."""

import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from condormeter.errors import CondormeterError
from condormeter.ledger.directory import explain, is_damage

log = structlog.get_logger()
_LEDGER = "ledger"


class Faults:
    def __init__(self, stop: threading.Event, state_dir: Path) -> None:
        self.stop, self.state_dir = stop, state_dir
        self.current: dict[str, str] = {}
        self.warnings: dict[str, str] = {}
        """What is incomplete, although nothing has failed."""
        self.fatal: str | None = None

    @property
    def has_own(self) -> bool:
        """Whether the daemon itself fails, as opposed to something that it talks to."""
        return any(subject.startswith(_LEDGER) for subject in list(self.current))

    def report(self, subject: str, error: str | None, **details: object) -> None:
        before = self.current.pop(subject, None) if error is None else self.current.get(subject)
        if self.stop.is_set():
            return
        if error is not None:
            self.current[subject] = error
            # Addresses and durations change from one try to the next.
            if re.sub(r"[\dx]\w*", "", error) != re.sub(r"[\dx]\w*", "", before or ""):
                log.error("fault.began", subject=subject, error=error, **details)
        elif before is not None:
            log.info("fault.ended", subject=subject)

    def warn(self, subject: str, text: str | None) -> None:
        if text is None:
            self.warnings.pop(subject, None)
            return
        if subject not in self.warnings:
            log.warning("incomplete", subject=subject, detail=text)
        self.warnings[subject] = text

    @contextmanager
    def guard(self, subject: str) -> Iterator[None]:
        """Let the daemon outlive anything but a damaged ledger."""
        try:
            yield
        except sqlite3.Error as error:
            self.report(f"{_LEDGER}, for {subject}", explain(error, self.state_dir))
            if is_damage(error):
                self.fatal = explain(error, self.state_dir)
                self.stop.set()
        except (CondormeterError, OSError) as error:
            self.report(f"task: {subject}", str(error))
        except Exception as error:
            self.report(f"task: {subject}", f"unexpected {error!r}", exc_info=True)
        else:
            self.report(f"{_LEDGER}, for {subject}", None)
            self.report(f"task: {subject}", None)
