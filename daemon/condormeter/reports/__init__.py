"""Questions to the ledger, answered as tables, CSV, JSON or HTML."""
