global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tunefarm-tracker
    scheme: https
    authorization:
      credentials_file: reader-token # From `tunefarm token create --role reader`.
    tls_config:
      ca_file: tracker.crt # The state folder's tls.crt.
      server_name: tunefarm-tracker
    static_configs:
      - targets: ["tracker:7471"]

  - job_name: tunefarm-agent
    static_configs:
      - targets: [] # HOST:PORT of each agent that runs with --http.
