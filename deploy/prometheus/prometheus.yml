global:
  # Keep this at no more than half of the daemon's --peak-window (2m), and no peak is missed.
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../chart/rules/alerts.yml
  # - ../chart/rules/dcgm.yml
  # - ../chart/rules/allocation.yml

# With ../alertmanager/alertmanager.yml, an alert reaches the owner of its workload.
# alerting:
#   alertmanagers:
#     - static_configs: [{targets: ["127.0.0.1:9093"]}]

scrape_configs:
  - job_name: gpumemd
    # `namespace`, `pod` and `container` name the workload that holds the memory, not the daemon.
    honor_labels: true
    relabel_configs:
      - action: labeldrop
        regex: namespace|pod|container
    static_configs:
      - targets: ["127.0.0.1:9478"]
