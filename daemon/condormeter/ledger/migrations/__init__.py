"""How an older ledger gets today's tables. A migration is frozen: it imports nothing of condormeter's."""
