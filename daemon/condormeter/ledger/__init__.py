"""The SQLite ledger: runs, jobs, the evidence for them, cursors, and what awaits delivery."""
