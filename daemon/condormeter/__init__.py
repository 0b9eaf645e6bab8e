"""Per-run wall time and CPU efficiency for HTCondor pools."""

__version__ = "1.2.0"
