"""The pool as metrics, for Prometheus to scrape."""
