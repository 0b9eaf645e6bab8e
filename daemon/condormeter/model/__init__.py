"""From evidence to runs and jobs. No I/O and no clock."""
