# Prometheus alerts. docs/runbook.md has an entry for each, under the alert's name.
# Each job is one service: a leader and its standbys.
groups:
  - name: streamrank-availability
    rules:
      - alert: StreamrankAbsent
        expr: absent(streamrank_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No streamrank instance is reporting.
          description: >-
            Prometheus has had no metrics from any instance for 5 minutes, so no other alert can
            fire.

      - alert: StreamrankDown
        expr: up{job=~".*streamrank.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An instance cannot be scraped.
          description: >-
            {{ $labels.instance }} could not be scraped for 2 minutes.

      - alert: StreamrankNoLeader
        expr: |
          group by (namespace, job) (max_over_time(streamrank_leader[1h]))
          unless group by (namespace, job) (streamrank_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Nothing is being published.
          description: >-
            No instance of {{ $labels.job }} has led for 2 minutes.

      - alert: StreamrankNoStandby
        expr: |
          count by (namespace, job) (streamrank_ready == 1) == 1
          and max_over_time(count by (namespace, job) (streamrank_ready == 1)[1d:5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No standby is ready.
          description: >-
            {{ $labels.job }} had a standby within the last day, and has had none for 15 minutes.

      - alert: StreamrankNotReady
        expr: streamrank_ready == 0 and streamrank_broker_reachable == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An instance has not caught up.
          description: >-
            {{ $labels.instance }} has been restoring, replaying or reconnecting for 15 minutes.

      - alert: StreamrankBrokerUnreachable
        expr: streamrank_broker_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Kafka is unreachable.
          description: >-
            {{ $labels.instance }} has not reached Kafka, or a partition has had no leader, for 2
            minutes.

      - alert: StreamrankReconnecting
        expr: increase(streamrank_interruptions_total[15m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An instance keeps reconnecting.
          description: >-
            {{ $labels.instance }} dropped its connections {{ $value | humanize }} times in 15
            minutes.

      - alert: StreamrankRestarting
        expr: |
          changes(process_start_time_seconds[30m]) > 3
          and max_over_time(streamrank_ready[30m])
        labels: {severity: warning}
        annotations:
          summary: An instance keeps restarting.
          description: >-
            {{ $labels.instance }} restarted {{ $value }} times in 30 minutes.

  - name: streamrank-freshness
    rules:
      - alert: StreamrankStalled
        expr: |
          sum without (topic, partition) (streamrank_lag_records) > 0
          and increase(streamrank_records_total[5m]) == 0
          and streamrank_broker_reachable == 1 and streamrank_memory_paused == 0
          and streamrank_leader == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Input is waiting and none is read.
          description: >-
            {{ $labels.instance }} is {{ $value | humanize }} offsets behind and has read nothing
            for 15 minutes.

      - alert: StreamrankFallingBehind
        expr: |
          sum without (topic, partition) (streamrank_lag_records) > 100000
          and sum without (topic, partition) (streamrank_lag_records)
            > sum without (topic, partition) (streamrank_lag_records offset 10m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Input comes faster than it is read.
          description: >-
            {{ $labels.instance }} is {{ $value | humanize }} offsets behind, and the gap is
            growing.

      - alert: StreamrankNotPublishing
        expr: |
          increase(streamrank_events_total[5m]) > 0
          and increase(streamrank_snapshots_total[5m]) == 0
          and streamrank_leader == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Events are counted and no snapshot follows.
          description: >-
            {{ $labels.instance }} leads, and has made no snapshot for 10 minutes.

      - alert: StreamrankSlowSnapshots
        expr: |
          histogram_quantile(0.95, rate(streamrank_snapshot_delay_seconds_bucket[5m])) > 15
          and streamrank_leader == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Snapshots are late.
          description: >-
            On {{ $labels.instance }}, one snapshot in 20 waits {{ $value | humanizeDuration }} or
            more.

      - alert: StreamrankNotConverging
        expr: streamrank_estimated_error > 0.1 and streamrank_leader == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Published scores are far from exact.
          description: >-
            On {{ $labels.instance }}, a board has an estimated error of {{ $value | humanize }}.

  - name: streamrank-input
    rules:
      - alert: StreamrankInvalidEvents
        expr: |
          sum without (reason) (rate(streamrank_rejected_events_total[10m]))
            / (sum without (reason) (rate(streamrank_rejected_events_total[10m]))
              + rate(streamrank_events_total[10m])) > 0.05
          and streamrank_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many events are invalid.
          description: >-
            {{ $labels.instance }} sends {{ $value | humanizePercentage }} of events to the dead-
            letter topic.

      - alert: StreamrankLimitReached
        expr: |
          increase(streamrank_rejected_events_total{reason="limit"}[10m]) > 0
          and ignoring (reason) streamrank_leader == 1
        labels: {severity: warning}
        annotations:
          summary: Events are rejected at a limit.
          description: >-
            {{ $labels.instance }} rejected {{ $value | humanize }} events in 10 minutes for their
            size, or for max_items or max_boards.

      - alert: StreamrankUnmatchedClicks
        expr: |
          sum without (result) (rate(streamrank_clicks_total{result="unmatched"}[30m]))
            / sum without (result) (rate(streamrank_clicks_total[30m])) > 0.05
          and streamrank_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many clicks match no impression.
          description: >-
            On {{ $labels.instance }}, {{ $value | humanizePercentage }} of clicks are unmatched, so
            click rates are underestimated.

  - name: streamrank-state
    rules:
      - alert: StreamrankCheckpointFailing
        expr: |
          increase(streamrank_checkpoint_failures_total[10m]) > 0
          and increase(streamrank_checkpoints_total[10m]) == 0
        labels: {severity: warning}
        annotations:
          summary: Checkpoints cannot be written.
          description: >-
            Every checkpoint that {{ $labels.instance }} tried in the last 10 minutes failed.

      - alert: StreamrankStateCopyStale
        expr: |
          increase(streamrank_events_total[30m]) > 0
          and increase(streamrank_state_copies_total[30m]) == 0
          and streamrank_leader == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The checkpoint copy in Kafka is stale.
          description: >-
            {{ $labels.instance }} is counting events and has finished no copy for 30 minutes.

      - alert: StreamrankMemoryHigh
        expr: |
          process_resident_memory_bytes / (streamrank_memory_limit_bytes > 0) > 0.85
          and streamrank_memory_paused == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Memory is near max_memory.
          description: >-
            {{ $labels.instance }} uses {{ $value | humanizePercentage }} of the memory at which it
            pauses.

      - alert: StreamrankMemoryPaused
        expr: streamrank_memory_paused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Reading is paused at max_memory.
          description: >-
            {{ $labels.instance }} reads nothing. No event is lost until the input topic expires it.

  - name: streamrank-forecasts
    rules:
      - alert: StreamrankWorseThanGuessing
        expr: |
          rate(streamrank_log_loss_total[6h]) / rate(streamrank_guess_log_loss_total[6h]) > 1.005
          and increase(streamrank_predicted_choices_total[6h]) >= 500
          and streamrank_leader == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The scores predict worse than guessing.
          description: >-
            The log-loss of {{ $labels.instance }} is {{ $value | humanizePercentage }} of that of
            guessing. If strengths change over time, set half_life = "auto". If the items are nearly
            equal, set prior = "auto". `streamrank evaluate` compares the settings on a log.
