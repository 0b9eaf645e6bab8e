# Add these entries to your prometheus.yml, and put rules.yml beside it.
rule_files:
  - rules.yml

scrape_configs:
  - job_name: condormeter
    # No longer than condormeter's interval_seconds, or the first runs of a new series are missed.
    scrape_interval: 60s
    # The file has the same token as /etc/condormeter/metrics-token. Without one, no series names an owner or a group.
    authorization:
      credentials_file: condormeter-token
    static_configs:
      - targets: ["localhost:9810"]
