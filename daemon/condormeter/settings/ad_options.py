"""The settings that bear on reading ads, light enough to send to a worker."""

from zlib import crc32

import msgspec

DEFAULT_TEXT_FIELDS = {
    "project": "ProjectName",
    "site": "MachineAttrGLIDEIN_Site0 ?: MATCH_GLIDEIN_Site ?: MATCH_EXP_JOB_GLIDEIN_Site",
}


class AdOptions(msgspec.Struct, frozen=True):
    machine_attributes: tuple[str, str, str | None] = ("HS06PerSlot", "HS06perWatt", None)
    cores_expression: str | None = None
    tags: dict[str, str] = {}
    number_fields: dict[str, str] = {}
    text_fields: dict[str, str] = {}
    job_type_attribute: str | None = None
    counts_routed_copy: bool = True
    known_schedds: frozenset[str] = frozenset()
    listed_schedds: frozenset[str] = frozenset()
    """Those that a collector lists now. One that was renamed is known by its old name too."""
    schedds_without_sizes: frozenset[str] = frozenset()
    """They have never had the policy, so an ad of theirs that claims a size is its owner's invention."""

    @property
    def changing_fields(self) -> set[str]:
        """A site's own fields can depend on any attribute, and so change while a job runs."""
        own_texts = (name for name, source in self.text_fields.items() if source != DEFAULT_TEXT_FIELDS.get(name))
        return {*self.number_fields, *own_texts}

    @property
    def checksum(self) -> int:
        """Of what the site has set. Schedds come and go by themselves."""
        nobody = dict.fromkeys(("known_schedds", "listed_schedds", "schedds_without_sizes"), frozenset[str]())
        return crc32(msgspec.json.encode(msgspec.structs.replace(self, **nobody)))
