# Prometheus rules. No fault of UCM fails a request, so none of these needs to wake anyone.
groups:
  - name: ucm
    rules:
      - alert: UcmTierOutOfService
        expr: max by (instance, tier) (ucm:breaker_open) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tier }} does not answer, and its hits are computed. Run `ucm doctor`"
      - alert: UcmCachePrivate
        expr: max by (instance) (ucm:cache_impaired{reason="private"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: UCM is unsure of the weights, so only this run's KV can hit. The log has the cause
      - alert: UcmCacheUnusable
        expr: max by (instance, reason) (ucm:cache_impaired{reason!="private"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Nothing is cached ({{ $labels.reason }}). The log has the cause"
      - alert: UcmDamagedRecords
        expr: sum by (instance, tier) (increase(ucm:damaged_records_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Records in {{ $labels.tier }} fail their checksums. Run `ucm verify`"
      - alert: UcmSavesDropped
        expr: >-
          sum by (instance) (rate(ucm:dropped_records_total[5m]) + rate(ucm:failed_save_blocks_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: KV is not being kept, as a tier is full, slow or read-only. The log has the cause
      - alert: UcmLoadsFail
        expr: >-
          sum by (instance) (rate(ucm:failed_loads_total[5m]))
          > 0.05 * sum by (instance) (rate(ucm:load_requests_num_sum[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of loads fail and are computed instead
      - alert: UcmTierTooSmall
        expr: >-
          avg by (instance, tier) (ucm:estimated_hit_ratio{capacity="2"})
          - avg by (instance, tier) (ucm:estimated_hit_ratio{capacity="1"}) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "At twice its capacity, {{ $labels.tier }} would hit over 10 points more"
      - alert: UcmQueueFull
        expr: sum by (instance) (rate(ucm:requests_total{end="rejected"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The request layer refuses requests. Add engines, or raise max_queue_size
