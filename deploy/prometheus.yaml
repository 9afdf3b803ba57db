# For a Prometheus in the cluster, whose service account may get, list and watch pods.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ucm
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
        regex: ucm-vllm;http
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
