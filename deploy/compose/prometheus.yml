global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules/alerts.yml]

scrape_configs:
  - job_name: tailwise
    authorization:
      credentials_file: /run/secrets/admin-token
    static_configs:
      - targets: ["gateway:8098"]
