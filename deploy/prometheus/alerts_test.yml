# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml

tests:
  - name: one NaN fires at once and clears; other bad input does not count
    interval: 1m
    input_series:
      - series: advantaged_errors_total{instance="a", reason="non_finite"}
        values: 0x4 1x15
      - series: advantaged_errors_total{instance="a", reason="invalid"}
        values: 0+1x20
    alert_rule_test:
      - { alertname: AdvantagedNonFiniteRollouts, eval_time: 4m }
      - alertname: AdvantagedNonFiniteRollouts
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Actors are sending NaN or infinity.
              description: A critic may have diverged. The server's log names the peer and the field.
      - { alertname: AdvantagedNonFiniteRollouts, eval_time: 12m }

  - name: one replica fails, then the other leaves discovery
    interval: 1m
    input_series:
      - series: up{job="advantaged", instance="a"}
        values: 1 0x15
      - series: up{job="advantaged", instance="b"}
        values: 1x9 stale
    alert_rule_test:
      - { alertname: AdvantagedReplicaDown, eval_time: 4m }
      - alertname: AdvantagedReplicaDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, job: advantaged, instance: a }
            exp_annotations: { summary: a cannot be scraped. }
      - { alertname: AdvantagedDown, eval_time: 9m }
      - alertname: AdvantagedDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica can be scraped. }

  - name: an internal error fires; a restart that resets the counter does not
    interval: 1m
    input_series:
      - series: advantaged_errors_total{instance="a", reason="internal"}
        values: 0 0 0 1
      - series: advantaged_errors_total{instance="b", reason="internal"}
        values: 3 3 0 0
    alert_rule_test:
      - alertname: AdvantagedInternalErrors
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a failed on a message; its log has the traceback. }

  - name: lasting refusals fire; a burst does not
    interval: 1m
    input_series:
      - series: advantaged_errors_total{instance="a", reason="busy"}
        values: 0+30x15
      - series: advantaged_errors_total{instance="a", reason="unauthenticated"}
        values: 0x9 500x5
    alert_rule_test:
      - alertname: AdvantagedRefusingCalls
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, reason: busy }
            exp_annotations: { summary: Calls keep being refused as busy. }

  - name: only the replica whose buffers stay full fires
    interval: 1m
    input_series:
      - { series: 'advantaged_buffered_bytes{instance="a"}', values: 90x10 }
      - { series: 'advantaged_buffered_bytes{instance="b"}', values: 70x5 90x4 }
      - { series: 'advantaged_buffer_limit_bytes{instance="a"}', values: 100x10 }
      - { series: 'advantaged_buffer_limit_bytes{instance="b"}', values: 100x10 }
    alert_rule_test:
      - alertname: AdvantagedBuffersNearlyFull
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a holds over 80% of its buffer limit. }

  - name: messages are fast for 15 minutes, then a tenth are slow
    interval: 1m
    input_series:
      - series: advantaged_request_duration_seconds_bucket{le="0.25"}
        values: 0+100x15 1590+90x15
      - series: advantaged_request_duration_seconds_bucket{le="0.5"}
        values: 0+100x31
      - series: advantaged_request_duration_seconds_bucket{le="+Inf"}
        values: 0+100x31
    alert_rule_test:
      - { alertname: AdvantagedSlow, eval_time: 15m }
      - alertname: AdvantagedSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: More than 1% of messages take over 250 ms. }
