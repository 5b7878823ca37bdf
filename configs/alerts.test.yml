# promtool test rules configs/alerts.test.yml
#
# Each alert is quiet at first and fires later, for "ill" and never for the near miss, "well".
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: StreamrankAbsent
    interval: 1m
    input_series:
      - series: 'streamrank_ready{instance="ill"}'
        values: 1 1 stale
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertname="StreamrankAbsent", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (alertname) (ALERTS{alertname="StreamrankAbsent", alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="StreamrankAbsent"}', value: 1}

  - name: StreamrankNoLeader
    interval: 1m
    input_series:
      - series: 'streamrank_leader{job="ill",instance="a"}'
        values: 1 1 stale
      - series: 'streamrank_leader{job="well",instance="a"}'
        values: 1 1 stale
      - series: 'streamrank_leader{job="well",instance="b"}'
        values: 0 0 0 1+0x57
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamrankNoLeader", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamrankNoLeader", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{job="ill"}', value: 1}

  - name: StreamrankNoStandby
    interval: 1m
    input_series:
      - series: 'streamrank_ready{job="ill",instance="a"}'
        values: 1+0x60
      - series: 'streamrank_ready{job="ill",instance="b"}'
        values: 1+0x5 stale
      - series: 'streamrank_ready{job="well",instance="a"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamrankNoStandby", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamrankNoStandby", alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{job="ill"}', value: 1}

  - name: StreamrankDown
    interval: 1m
    input_series:
      - series: 'up{job="streamrank",instance="ill"}'
        values: 1 0+0x59
      - series: 'up{job="streamrank",instance="well"}'
        values: 1 0 1+0x58
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankDown", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankDown", alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankNotReady
    interval: 1m
    input_series:
      - series: 'streamrank_ready{instance="ill"}'
        values: 0+0x60
      - series: 'streamrank_broker_reachable{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_ready{instance="well"}'
        values: 0+0x10 1+0x49
      - series: 'streamrank_broker_reachable{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankNotReady", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankNotReady", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankBrokerUnreachable
    interval: 1m
    input_series:
      - series: 'streamrank_broker_reachable{instance="ill"}'
        values: 1 0+0x59
      - series: 'streamrank_broker_reachable{instance="well"}'
        values: 1 0 1+0x58
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankBrokerUnreachable", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankBrokerUnreachable", alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankReconnecting
    interval: 1m
    input_series:
      - series: 'streamrank_interruptions_total{instance="ill"}'
        values: 0+2x60
      - series: 'streamrank_interruptions_total{instance="well"}'
        values: 0 2+0x59
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankReconnecting", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankReconnecting", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankRestarting
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="ill"}'
        values: 0+60x60
      - series: 'streamrank_ready{instance="ill"}'
        values: 0+0x60
      - series: 'process_start_time_seconds{instance="well"}'
        values: 0 60+0x59
      - series: 'streamrank_ready{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankRestarting", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankRestarting", alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankStalled
    interval: 1m
    input_series:
      - series: 'streamrank_lag_records{instance="ill",topic="t",partition="0"}'
        values: 50+0x60
      - series: 'streamrank_records_total{instance="ill"}'
        values: 9+0x60
      - series: 'streamrank_broker_reachable{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_memory_paused{instance="ill"}'
        values: 0+0x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_lag_records{instance="well",topic="t",partition="0"}'
        values: 0+0x60
      - series: 'streamrank_records_total{instance="well"}'
        values: 9+0x60
      - series: 'streamrank_broker_reachable{instance="well"}'
        values: 1+0x60
      - series: 'streamrank_memory_paused{instance="well"}'
        values: 0+0x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankStalled", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankStalled", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankFallingBehind
    interval: 1m
    input_series:
      - series: 'streamrank_lag_records{instance="ill",topic="t",partition="0"}'
        values: 0+50000x60
      - series: 'streamrank_lag_records{instance="well",topic="t",partition="0"}'
        values: 9000000-50000x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankFallingBehind", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankFallingBehind", alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankNotPublishing
    interval: 1m
    input_series:
      - series: 'streamrank_events_total{instance="ill"}'
        values: 0+60x60
      - series: 'streamrank_snapshots_total{instance="ill"}'
        values: 3+0x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_events_total{instance="well"}'
        values: 0+60x60
      - series: 'streamrank_snapshots_total{instance="well"}'
        values: 3+0x60
      - series: 'streamrank_leader{instance="well"}'
        values: 0+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankNotPublishing", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankNotPublishing", alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankSlowSnapshots
    interval: 1m
    input_series:
      - series: 'streamrank_snapshot_delay_seconds_bucket{instance="ill",le="15.0"}'
        values: 0+80x60
      - series: 'streamrank_snapshot_delay_seconds_bucket{instance="ill",le="60.0"}'
        values: 0+100x60
      - series: 'streamrank_snapshot_delay_seconds_bucket{instance="ill",le="+Inf"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_snapshot_delay_seconds_bucket{instance="well",le="15.0"}'
        values: 0+99x60
      - series: 'streamrank_snapshot_delay_seconds_bucket{instance="well",le="60.0"}'
        values: 0+100x60
      - series: 'streamrank_snapshot_delay_seconds_bucket{instance="well",le="+Inf"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankSlowSnapshots", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankSlowSnapshots", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankNotConverging
    interval: 1m
    input_series:
      - series: 'streamrank_estimated_error{instance="ill"}'
        values: 0.5+0x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_estimated_error{instance="well"}'
        values: 0.5+0x10 0.01+0x49
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankNotConverging", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankNotConverging", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankInvalidEvents
    interval: 1m
    input_series:
      - series: 'streamrank_rejected_events_total{instance="ill",reason="json"}'
        values: 0+60x60
      - series: 'streamrank_events_total{instance="ill"}'
        values: 0+0x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_rejected_events_total{instance="well",reason="json"}'
        values: 0+1x60
      - series: 'streamrank_events_total{instance="well"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankInvalidEvents", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankInvalidEvents", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankLimitReached
    interval: 1m
    input_series:
      - series: 'streamrank_rejected_events_total{instance="ill",reason="limit"}'
        values: 0+0x4 1+0x55
      - series: 'streamrank_rejected_events_total{instance="ill",reason="json"}'
        values: 0+0x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_rejected_events_total{instance="well",reason="limit"}'
        values: 0+0x60
      - series: 'streamrank_rejected_events_total{instance="well",reason="json"}'
        values: 0+1x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankLimitReached", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankLimitReached", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankUnmatchedClicks
    interval: 1m
    input_series:
      - series: 'streamrank_clicks_total{instance="ill",result="unmatched"}'
        values: 0+10x60
      - series: 'streamrank_clicks_total{instance="ill",result="matched"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_clicks_total{instance="well",result="unmatched"}'
        values: 0+4x60
      - series: 'streamrank_clicks_total{instance="well",result="matched"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
      - series: 'streamrank_clicks_total{instance="standby",result="unmatched"}'
        values: 0+10x60
      - series: 'streamrank_clicks_total{instance="standby",result="matched"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="standby"}'
        values: 0+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankUnmatchedClicks", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankUnmatchedClicks", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankCheckpointFailing
    interval: 1m
    input_series:
      - series: 'streamrank_checkpoint_failures_total{instance="ill"}'
        values: 0+0x3 1+2x56
      - series: 'streamrank_checkpoints_total{instance="ill"}'
        values: 0+2x3 6+0x56
      - series: 'streamrank_checkpoint_failures_total{instance="well"}'
        values: 0+0x9 1+0x50
      - series: 'streamrank_checkpoints_total{instance="well"}'
        values: 0+2x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankCheckpointFailing", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankCheckpointFailing", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankStateCopyStale
    interval: 1m
    input_series:
      - series: 'streamrank_events_total{instance="ill"}'
        values: 0+60x60
      - series: 'streamrank_state_copies_total{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_events_total{instance="well"}'
        values: 60+0x60
      - series: 'streamrank_state_copies_total{instance="well"}'
        values: 1+0x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankStateCopyStale", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankStateCopyStale", alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankMemoryHigh
    interval: 1m
    input_series:
      - series: 'process_resident_memory_bytes{instance="ill"}'
        values: 900+0x60
      - series: 'streamrank_memory_limit_bytes{instance="ill"}'
        values: 1000+0x60
      - series: 'streamrank_memory_paused{instance="ill"}'
        values: 0+0x60
      - series: 'process_resident_memory_bytes{instance="well"}'
        values: 800+0x60
      - series: 'streamrank_memory_limit_bytes{instance="well"}'
        values: 1000+0x60
      - series: 'streamrank_memory_paused{instance="well"}'
        values: 0+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankMemoryHigh", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankMemoryHigh", alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankMemoryPaused
    interval: 1m
    input_series:
      - series: 'streamrank_memory_paused{instance="ill"}'
        values: 0 1+0x59
      - series: 'streamrank_memory_paused{instance="well"}'
        values: 0 1 0+0x58
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankMemoryPaused", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankMemoryPaused", alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}

  - name: StreamrankWorseThanGuessing
    interval: 1m
    input_series:
      - series: 'streamrank_log_loss_total{instance="ill"}'
        values: 0+75x60
      - series: 'streamrank_guess_log_loss_total{instance="ill"}'
        values: 0+69x60
      - series: 'streamrank_predicted_choices_total{instance="ill"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="ill"}'
        values: 1+0x60
      - series: 'streamrank_log_loss_total{instance="well"}'
        values: 0+60x60
      - series: 'streamrank_guess_log_loss_total{instance="well"}'
        values: 0+69x60
      - series: 'streamrank_predicted_choices_total{instance="well"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="well"}'
        values: 1+0x60
      - series: 'streamrank_log_loss_total{instance="sparse"}'
        values: 0+0.9x60
      - series: 'streamrank_guess_log_loss_total{instance="sparse"}'
        values: 0+0.69x60
      - series: 'streamrank_predicted_choices_total{instance="sparse"}'
        values: 0+1x60
      - series: 'streamrank_leader{instance="sparse"}'
        values: 1+0x60
      - series: 'streamrank_log_loss_total{instance="standby"}'
        values: 0+75x60
      - series: 'streamrank_guess_log_loss_total{instance="standby"}'
        values: 0+69x60
      - series: 'streamrank_predicted_choices_total{instance="standby"}'
        values: 0+100x60
      - series: 'streamrank_leader{instance="standby"}'
        values: 0+0x60
    promql_expr_test:
      - expr: group by (instance) (ALERTS{alertname="StreamrankWorseThanGuessing", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: group by (instance) (ALERTS{alertname="StreamrankWorseThanGuessing", alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{instance="ill"}', value: 1}
