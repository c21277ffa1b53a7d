global:
  scrape_interval: 5s

scrape_configs:
  - job_name: sightserve
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["sightserve:8000"]
