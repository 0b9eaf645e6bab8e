"""Judge running jobs, keep the state of alerts, and notify."""
