apiVersion: 1
providers:
  - name: streamrank
    type: file
    options:
      path: /etc/grafana/dashboards
