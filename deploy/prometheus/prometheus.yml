global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: advantaged
    # Compose's DNS answers with the address of every replica.
    dns_sd_configs:
      - names: [advantaged]
        type: A
        port: 9464
        refresh_interval: 10s
