apiVersion: 1
providers:
  - name: Tailwise
    type: file
    options:
      path: /etc/grafana/dashboards
