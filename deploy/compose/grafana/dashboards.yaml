apiVersion: 1
providers:
  - name: gpumemd
    type: file
    options:
      path: /etc/grafana/dashboards
