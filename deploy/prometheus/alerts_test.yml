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
              description: A critic may have diverged. The server's log names the actor and the field.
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

  - name: an actor that keeps being refused fires, over any replicas; one burst does not
    interval: 1m
    input_series:
      - series: advantaged_run_refusals_total{instance="a", run="ppo", actor="bad"}
        values: 0+1x7 7x12
      - series: advantaged_run_refusals_total{instance="b", run="ppo", actor="bad"}
        values: _x7 0+1x12
      - series: advantaged_run_refusals_total{instance="a", run="ppo", actor="once"}
        values: 0 1000x19
    alert_rule_test:
      - { alertname: AdvantagedActorKeepsBeingRefused, eval_time: 9m }
      - alertname: AdvantagedActorKeepsBeingRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, run: ppo, actor: bad }
            exp_annotations: { summary: bad of run ppo keeps being refused. }

  - name: a run that stops fires, also if its series go, and clears; one that moves does not
    interval: 1m
    input_series:
      - series: advantaged_run_steps_total{instance="a", run="hung"}
        values: 0+100x10 1000x70
      - series: advantaged_run_steps_total{instance="b", run="gone"}
        values: 0+100x10 stale
      - series: advantaged_run_steps_total{instance="b", run="moved"}
        values: 0+100x10 stale
      - series: advantaged_run_steps_total{instance="a", run="moved"}
        values: _x10 0+100x70
    alert_rule_test:
      - { alertname: AdvantagedRunSilent, eval_time: 22m }
      - alertname: AdvantagedRunSilent
        eval_time: 27m
        exp_alerts:
          - exp_labels: { severity: info, run: hung }
            exp_annotations: { summary: Run hung has had no step answered for 15 minutes. }
          - exp_labels: { severity: info, run: gone }
            exp_annotations: { summary: Run gone has had no step answered for 15 minutes. }
      - { alertname: AdvantagedRunSilent, eval_time: 75m }

  - name: a critic that explains 2% fires; one that explains the gap between replicas does not
    interval: 1m
    input_series:
      # The returns have a mean of 1e9 + 1 and a variance of 1, and the errors a variance of 0.98.
      - { series: 'advantaged_run_centre{instance="a", run="bad", quantity="return", band="0@1e9"}', values: 1e9x60 }
      - { series: 'advantaged_run_samples_total{instance="a", run="bad", quantity="return", band="0@1e9"}', values: 0+100x60 }
      - { series: 'advantaged_run_above_total{instance="a", run="bad", quantity="return", band="0@1e9"}', values: 0+100x60 }
      - { series: 'advantaged_run_below_total{instance="a", run="bad", quantity="return", band="0@1e9"}', values: 0x60 }
      - { series: 'advantaged_run_squares_total{instance="a", run="bad", quantity="return", band="0@1e9"}', values: 0+200x60 }
      - { series: 'advantaged_run_centre{instance="a", run="bad", quantity="error", band="0@0"}', values: 0x60 }
      - { series: 'advantaged_run_samples_total{instance="a", run="bad", quantity="error", band="0@0"}', values: 0+100x60 }
      - { series: 'advantaged_run_above_total{instance="a", run="bad", quantity="error", band="0@0"}', values: 0+0x60 }
      - { series: 'advantaged_run_below_total{instance="a", run="bad", quantity="error", band="0@0"}', values: 0x60 }
      - { series: 'advantaged_run_squares_total{instance="a", run="bad", quantity="error", band="0@0"}', values: 0+98x60 }
      # The returns have a variance of 1 about 0 and about 2, so 2 in all. The errors have 1.
      - { series: 'advantaged_run_centre{instance="a", run="good", quantity="return", band="0@0"}', values: 0x60 }
      - { series: 'advantaged_run_samples_total{instance="a", run="good", quantity="return", band="0@0"}', values: 0+100x60 }
      - { series: 'advantaged_run_above_total{instance="a", run="good", quantity="return", band="0@0"}', values: 0+0x60 }
      - { series: 'advantaged_run_below_total{instance="a", run="good", quantity="return", band="0@0"}', values: 0x60 }
      - { series: 'advantaged_run_squares_total{instance="a", run="good", quantity="return", band="0@0"}', values: 0+100x60 }
      - { series: 'advantaged_run_centre{instance="b", run="good", quantity="return", band="0@2"}', values: 2x60 }
      - { series: 'advantaged_run_samples_total{instance="b", run="good", quantity="return", band="0@2"}', values: 0+100x60 }
      - { series: 'advantaged_run_above_total{instance="b", run="good", quantity="return", band="0@2"}', values: 0+0x60 }
      - { series: 'advantaged_run_below_total{instance="b", run="good", quantity="return", band="0@2"}', values: 0x60 }
      - { series: 'advantaged_run_squares_total{instance="b", run="good", quantity="return", band="0@2"}', values: 0+100x60 }
      - { series: 'advantaged_run_centre{instance="a", run="good", quantity="error", band="0@0"}', values: 0x60 }
      - { series: 'advantaged_run_samples_total{instance="a", run="good", quantity="error", band="0@0"}', values: 0+100x60 }
      - { series: 'advantaged_run_above_total{instance="a", run="good", quantity="error", band="0@0"}', values: 0+0x60 }
      - { series: 'advantaged_run_below_total{instance="a", run="good", quantity="error", band="0@0"}', values: 0x60 }
      - { series: 'advantaged_run_squares_total{instance="a", run="good", quantity="error", band="0@0"}', values: 0+100x60 }
    promql_expr_test:
      - expr: round(run:advantaged_quantity:variance10m{quantity="return"}, 0.001)
        eval_time: 20m
        exp_samples:
          - { labels: '{run="bad", quantity="return"}', value: 1 }
          - { labels: '{run="good", quantity="return"}', value: 2 }
    alert_rule_test:
      - { alertname: AdvantagedCriticExplainsNothing, eval_time: 25m }
      - alertname: AdvantagedCriticExplainsNothing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, run: bad }
            exp_annotations:
              summary: The critic of run bad explains under 5% of the returns' variance.

  - name: 98% of groups tied fires; 90%, or a run with no groups, does not
    interval: 1m
    input_series:
      - { series: 'advantaged_run_groups_total{run="easy"}', values: 0+100x30 }
      - { series: 'advantaged_run_tied_groups_total{run="easy"}', values: 0+98x30 }
      - { series: 'advantaged_run_groups_total{run="hard"}', values: 0+100x30 }
      - { series: 'advantaged_run_tied_groups_total{run="hard"}', values: 0+90x30 }
      - { series: 'advantaged_run_groups_total{run="ppo"}', values: 0+0x30 }
      - { series: 'advantaged_run_tied_groups_total{run="ppo"}', values: 0+0x30 }
    alert_rule_test:
      - { alertname: AdvantagedGroupsTied, eval_time: 10m }
      - alertname: AdvantagedGroupsTied
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, run: easy }
            exp_annotations: { summary: Over 95% of the groups of run easy are tied. }
