"""The web pages and the JSON API. They show reports, and compute nothing."""
