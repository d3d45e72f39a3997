# `make rules` copies the spec from deploy/prometheus/alerts.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: advantaged
  labels:
    release: kube-prometheus-stack
spec:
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
            description: A critic may have diverged. The server's log names the actor and the field.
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
    - name: advantaged-runs
      rules:
        # Each run's variances, step by step. docs/runs.md explains the bands.
        - record: band:advantaged_samples:rate10m
          expr: rate(advantaged_run_samples_total[10m]) > 0
        - record: band:advantaged_offset:mean10m
          expr: >-
            (rate(advantaged_run_above_total[10m]) - rate(advantaged_run_below_total[10m])) / band:advantaged_samples:rate10m
        - record: band:advantaged_quantity:mean10m
          expr: last_over_time(advantaged_run_centre[10m]) + band:advantaged_offset:mean10m
        - record: run:advantaged_quantity:mean10m
          expr: >-
            sum by (run, quantity) (band:advantaged_samples:rate10m * band:advantaged_quantity:mean10m) / sum by (run, quantity) (band:advantaged_samples:rate10m)
        - record: run:advantaged_quantity:variance10m
          expr: >-
            sum by (run, quantity) (

              clamp_min(rate(advantaged_run_squares_total[10m])
                - band:advantaged_samples:rate10m * band:advantaged_offset:mean10m ^ 2, 0)
              + band:advantaged_samples:rate10m * (band:advantaged_quantity:mean10m
                - on (run, quantity) group_left () run:advantaged_quantity:mean10m) ^ 2)
            / sum by (run, quantity) (band:advantaged_samples:rate10m)
        - alert: AdvantagedActorKeepsBeingRefused
          expr: sum by (run, actor) (increase(advantaged_run_refusals_total[5m])) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.actor }} of run {{ $labels.run }} keeps being refused."
        - alert: AdvantagedRunSilent
          # The server cannot tell a run that has ended from one that hangs, so this clears by itself.
          expr: >-
            sum by (run) (increase(advantaged_run_steps_total{run!="(other)"}[1h])) > 0 unless sum by (run) (increase(advantaged_run_steps_total[15m])) > 0
          labels:
            severity: info
          annotations:
            summary: "Run {{ $labels.run }} has had no step answered for 15 minutes."
        - alert: AdvantagedCriticExplainsNothing
          expr: >-
            1 - run:advantaged_quantity:variance10m{quantity="error", run!="(other)"} / on (run) (run:advantaged_quantity:variance10m{quantity="return"} > 0) < 0.05
          for: 30m
          labels:
            severity: warning
          annotations:
            summary: "The critic of run {{ $labels.run }} explains under 5% of the returns' variance."
        - alert: AdvantagedGroupsTied
          expr: >-
            sum by (run) (rate(advantaged_run_tied_groups_total{run!="(other)"}[15m])) / sum by (run) (rate(advantaged_run_groups_total[15m])) > 0.95
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "Over 95% of the groups of run {{ $labels.run }} are tied."
