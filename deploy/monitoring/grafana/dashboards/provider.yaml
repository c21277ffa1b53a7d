apiVersion: 1
providers:
  - name: Sightserve
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
