"""InfluxDB, as the source from which a lost or restored ledger is refilled."""
