"""The daemon: its schedule, its worker processes, its health."""
