apiVersion: 1
providers:
  - { name: modelpool, type: file, options: { path: /etc/grafana/provisioning/dashboards } }
