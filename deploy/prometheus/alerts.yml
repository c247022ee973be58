# Written by `make rules`. Change templates/alerts.yml.j2, or the package's schema/thresholds.py, instead.
groups:
  - name: training-alerts
    rules:
      - alert: TrainingLossNotFinite
        expr: rank:training_nonfinite_steps:recent
        labels: { severity: critical }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            the loss was NaN or infinite in {{ $value }} steps
          runbook: docs/alerts.md#traininglossnotfinite

      - alert: TrainingValueNotFinite
        expr: |
          max by (training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)
        labels: { severity: critical }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            {{ $labels.training_scalar_name }} was NaN or infinite
          runbook: docs/alerts.md#trainingvaluenotfinite

      - alert: TrainingStalled
        expr: rank:training_stalled:seconds
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            no progress for {{ $value | humanizeDuration }}
          runbook: docs/alerts.md#trainingstalled

      - alert: TrainingFailed
        expr: |
          max without (training_run_state) (rank:training_ended:bool{training_run_state="failed"})
            unless on (training_run_name) rank:training_restarted:bool
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            failed
          runbook: docs/alerts.md#trainingfailed

      - alert: TrainingLost
        expr: rank:training_lost:seconds unless on (training_run_name) rank:training_restarted:bool
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            silent for {{ $value | humanizeDuration }}, without having reported an end
          runbook: docs/alerts.md#traininglost

      - alert: TrainingStraggler
        # Only the first of these phases that has a slow rank: slowness in a later one may be a wait for that rank.
        expr: |
          rank:training_straggler:rate5m{training_phase_name="data"}
            or on (training_run_id) rank:training_straggler:rate5m{training_phase_name="forward"}
            or on (training_run_id) rank:training_straggler:rate5m{training_phase_name="other"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            {{ $value | humanizePercentage }} more of a step in {{ $labels.training_phase_name }} than the others
          runbook: docs/alerts.md#trainingstraggler

      - alert: TrainingLossSpike
        expr: |
          max by (training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            the loss has jumped
          runbook: docs/alerts.md#traininglossspike

      - alert: TrainingThroughputDrop
        expr: |
          run:training_steps_per_second:mean / quantile_over_time(0.5, run:training_steps_per_second:mean[60m] offset 5m) < 0.7
            and on (training_run_id) rank:training_live:bool
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), all ranks:
            at {{ $value | humanizePercentage }} of its usual speed
          runbook: docs/alerts.md#trainingthroughputdrop

      - alert: TrainingInputBound
        expr: |
          min by (training_run_id, training_run_name) (rank:training_phase:rate5m{training_phase_name="data"}) > 0.3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), all ranks:
            {{ $value | humanizePercentage }} of the time goes to waiting for data
          runbook: docs/alerts.md#traininginputbound

      - alert: TrainingCheckpointOverdue
        expr: |
          (
            run:training_checkpoint_age_seconds:min > 60 * 60
              > 3 * (run:training_elapsed_seconds:max - run:training_checkpoint_age_seconds:min)
              / max by (training_run_id, training_run_name) (training_checkpoint_duration_seconds_count{training_checkpoint_operation="save"})
            or (run:training_elapsed_seconds:max > 360 * 60 unless run:training_checkpoint_age_seconds:min)
          ) and on (training_run_id) rank:training_live:bool
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), all ranks:
            no checkpoint for {{ $value | humanizeDuration }}
          runbook: docs/alerts.md#trainingcheckpointoverdue

      - alert: TrainingWillMissTimeLimit
        expr: run:training_remaining_seconds:max - run:training_seconds_to_limit:max > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), all ranks:
            needs {{ $value | humanizeDuration }} more than the job's limit leaves
          runbook: docs/alerts.md#trainingwillmisstimelimit

      - alert: TrainingGpuHot
        expr: |
          max by (training_run_id, training_run_name, training_rank, hw_id) (hw_temperature_celsius) > 85
            and on (training_run_id, training_rank) rank:training_live:bool
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            {{ $labels.hw_id }} is at {{ $value }} °C
          runbook: docs/alerts.md#traininggpuhot

      - alert: TrainingGpuThrottled
        expr: |
          max by (training_run_id, training_run_name, training_rank, hw_id, training_gpu_throttle_reason)
            (training_gpu_throttled{training_gpu_throttle_reason!="power"}) == 1
            and on (training_run_id, training_rank) rank:training_live:bool
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            {{ $labels.hw_id }} is slowed ({{ $labels.training_gpu_throttle_reason }})
          runbook: docs/alerts.md#traininggputhrottled

      - alert: TrainingGpuMemoryErrors
        expr: |
          max by (training_run_id, training_run_name, training_rank, hw_id) (hw_errors_total{error_type="uncorrected"}) > 0
        labels: { severity: critical }
        annotations:
          summary: >-
            Run {{ $labels.training_run_name }} ({{ $labels.training_run_id }}), rank {{ $labels.training_rank }}:
            {{ $labels.hw_id }} has uncorrected memory errors
          runbook: docs/alerts.md#traininggpumemoryerrors

      - alert: TrainingCollectorDown
        expr: up{job="otel-collector"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            The collector at {{ $labels.instance }} is down, so no run or rank is being watched
          runbook: docs/alerts.md#trainingcollectordown
