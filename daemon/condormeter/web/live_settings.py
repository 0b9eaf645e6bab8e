"""The settings, read again when their file changes. So a new price or leader needs no restart."""

from collections.abc import Callable
from pathlib import Path

from condormeter.access import check_exposure
from condormeter.errors import CondormeterError
from condormeter.settings.sections import Settings

_LISTENER = {"address", "port", "socket"}


class LiveSettings:
    def __init__(self, load: Callable[[], Settings], path: Path | None) -> None:
        self._load, self._path, self.has_fault = load, path, False
        self._mark, self._settings = self._read_mark(), load()
        check_exposure(self._settings.web)

    def _read_mark(self) -> bytes | None:
        return self._path.read_bytes() if self._path and self._path.is_file() else None

    def get(self) -> Settings:
        try:
            if (mark := self._read_mark()) != self._mark:
                self._mark, new = mark, self._load()
                # The server still listens where it began to, and who may ask must suit that.
                web = new.web.model_copy(update=self._settings.web.model_dump(include=_LISTENER))
                check_exposure(web)
                self._settings, self.has_fault = new.model_copy(update={"web": web}), False
        except (CondormeterError, OSError):
            self.has_fault = True
        return self._settings
