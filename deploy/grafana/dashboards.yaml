apiVersion: 1
providers:
  - name: tunefarm
    type: file
    options:
      path: /var/lib/grafana/dashboards
