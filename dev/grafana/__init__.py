"""Generates deploy/grafana. Run `make generated`."""
