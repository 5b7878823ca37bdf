global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alert rules assume one job per service: a leader and its standbys.
  - job_name: streamrank
    # Without the service's token, a scrape omits the series that have a board label.
    authorization:
      credentials_file: http-token
    static_configs:
      - targets: ["streamrank:9464"]
