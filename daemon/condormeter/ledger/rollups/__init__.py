"""Totals over periods. The rollups are a cache of them: dropping it loses nothing."""
