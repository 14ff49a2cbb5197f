groups:
  - name: modelpool
    rules:
      - alert: ModelpoolDown
        expr: up{job="modelpool"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} doesn't answer."

      - alert: ModelpoolErrors
        expr: |
          sum by (model) (rate(modelpool_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(modelpool_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of the requests to {{ $labels.model }} fail or time out."

      - alert: ModelpoolOverloaded
        expr: sum by (model) (rate(modelpool_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} refuses requests. Add replicas."

      - alert: ModelpoolVersionFailed
        expr: modelpool_model_state{state="failed"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.model }} won't load. /models says why."

      - alert: ModelpoolThrashing
        expr: sum by (instance) (rate(modelpool_evictions_total[10m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} evicts over six models a minute. Raise --memory-budget."
