"""Test an idle job against slots, both from saved output of condor_q and condor_status."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import classad2

from condormeter.model.matching import Match
from condormeter.sources.ad_values import disarmed
from condormeter.sources.files.ad_files import FileAd, read_json_ads, read_xml_ads
from condormeter.sources.files.input_file import BrokenFileError, InputFile
from condormeter.sources.files.long_ads import LongAdReader
from condormeter.sources.matching import Slots, awaits_a_slot


class SavedPool:
    def __init__(self, paths: list[Path]) -> None:
        slots, self._jobs = {}, dict[tuple[str, ...], classad2.ClassAd]()
        for ad in (ad for path in paths for ad in _ads(InputFile(path))):
            if ad.get("MyType") in ("Machine", "Slot"):
                slots[str(ad.get("Name"))] = ad
            elif awaits_a_slot(ad):
                self._jobs[tuple(str(ad.get("GlobalJobId")).split("#")[:2])] = ad
        self._slots = Slots(slots.values())

    def match(self, schedd: str | None, job_id: str) -> Match | None:
        job = self._jobs.get((schedd or "", job_id))
        match = None if job is None else self._slots.match(job)
        return match if match and (match.machines or match.cause) else None


def _ads(file: InputFile) -> Iterator[classad2.ClassAd]:
    """Yield a file's ads. The import has named every fault already."""
    with suppress(BrokenFileError, OSError):
        head = file.head()
        if "requirements" in head.lower() and "\n***" not in head:
            read = {"[": read_json_ads, "{": read_json_ads, "<": read_xml_ads}.get(head.lstrip()[0])
            records = read(file) if read else LongAdReader().read(file, has_banners=False)
            yield from (disarmed(record.ad) for record in records if isinstance(record, FileAd))
