apiVersion: 1
providers:
  - name: advantaged
    type: file
    options:
      path: /etc/grafana/dashboards
