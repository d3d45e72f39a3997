groups:
  - name: advantaged
    rules:
      - alert: AdvantagedNonFiniteRollouts
        # No `for`: an actor may well exit on its first refusal.
        expr: sum(increase(advantaged_errors_total{reason="non_finite"}[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Actors are sending NaN or infinity.
          description: A critic may have diverged. The server's log names the peer and the field.

      - alert: AdvantagedDown
        expr: absent(up{job="advantaged"} == 1)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No replica can be scraped.

      - alert: AdvantagedReplicaDown
        expr: up{job="advantaged"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: AdvantagedInternalErrors
        expr: sum by (instance) (increase(advantaged_errors_total{reason="internal"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} failed on a message; its log has the traceback."

      - alert: AdvantagedRefusingCalls
        expr: sum by (reason) (rate(advantaged_errors_total{reason!~"non_finite|internal"}[2m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Calls keep being refused as {{ $labels.reason }}."

      - alert: AdvantagedBuffersNearlyFull
        expr: advantaged_buffered_bytes / advantaged_buffer_limit_bytes > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} holds over 80% of its buffer limit."

      - alert: AdvantagedSlow
        expr: >-
          histogram_quantile(0.99,
            sum by (le) (rate(advantaged_request_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: More than 1% of messages take over 250 ms.
