# Written by `make rules`. Change templates/recording_rules.yml.j2, or the package's schema/thresholds.py, instead.
# `rank:` figures have a run's id and name and the rank; `run:` figures are the whole job's.
groups:
  - name: training
    rules:
      - record: rank:training_last_seen:timestamp
        expr: max by (training_run_id, training_run_name, training_rank) (timestamp(training_run_elapsed_time_seconds))
      - record: rank:training_live:bool
        expr: |
          max by (training_run_id, training_run_name, training_rank) (training_run_status{training_run_state="running"}) == 1
            and time() - rank:training_last_seen:timestamp < 3 * 60
      # A rank that has ended stays for a moment, so that even the shortest run is recorded.
      - record: rank:training_current:timestamp
        expr: |
          rank:training_last_seen:timestamp
            and (rank:training_live:bool or time() - rank:training_last_seen:timestamp < 1 * 60)

      # Prometheus repeats a gauge's last value for five minutes. One that was not in its rank's latest export, such as
      # the loss while it is NaN, is left out here.
      - record: rank:training_idle_seconds:max
        expr: |
          max by (training_run_id, training_run_name, training_rank) (training_run_idle_time_seconds and timestamp(training_run_idle_time_seconds)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: rank:training_stall_threshold_seconds:max
        expr: |
          max by (training_run_id, training_run_name, training_rank) (training_run_stall_threshold_seconds and timestamp(training_run_stall_threshold_seconds)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: rank:training_loss:max
        expr: |
          max by (training_run_id, training_run_name, training_rank) (training_loss and timestamp(training_loss)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_gradient_norm:mean
        expr: |
          avg by (training_run_id, training_run_name) (training_gradient_norm and timestamp(training_gradient_norm)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_steps_per_second:mean
        expr: |
          avg by (training_run_id, training_run_name) (training_step_throughput_per_second and timestamp(training_step_throughput_per_second)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_samples_per_second:sum
        expr: |
          sum by (training_run_id, training_run_name) (training_sample_throughput_per_second and timestamp(training_sample_throughput_per_second)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_tokens_per_second:sum
        expr: |
          sum by (training_run_id, training_run_name) (training_token_throughput_per_second and timestamp(training_token_throughput_per_second)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_generated_tokens_per_second:sum
        expr: |
          sum by (training_run_id, training_run_name) (training_generated_token_throughput_per_second and timestamp(training_generated_token_throughput_per_second)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_flops_per_second:sum
        expr: |
          sum by (training_run_id, training_run_name) (training_flop_throughput_per_second and timestamp(training_flop_throughput_per_second)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_mfu:mean
        expr: |
          avg by (training_run_id, training_run_name) (training_mfu_ratio and timestamp(training_mfu_ratio)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_planned_steps:max
        expr: |
          max by (training_run_id, training_run_name) (training_run_planned_steps and timestamp(training_run_planned_steps)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_remaining_seconds:max
        expr: |
          max by (training_run_id, training_run_name) (training_run_remaining_time_seconds and timestamp(training_run_remaining_time_seconds)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_seconds_to_limit:max
        expr: |
          max by (training_run_id, training_run_name) (training_run_time_to_limit_seconds and timestamp(training_run_time_to_limit_seconds)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_projected_cost:sum
        expr: |
          sum by (training_run_id, training_run_name) (training_run_projected_cost and timestamp(training_run_projected_cost)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_checkpoint_age_seconds:min
        expr: |
          min by (training_run_id, training_run_name) (training_checkpoint_age_seconds and timestamp(training_checkpoint_age_seconds)
            >= on (training_run_id, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_loss:mean
        expr: |
          avg by (training_run_id, training_run_name) (rank:training_loss:max)
            unless on (training_run_id) (rank:training_current:timestamp
              and on (training_run_id, training_rank) training_nonfinite_steps_total > 0 unless rank:training_loss:max)

      - record: run:training_step:max
        expr: max by (training_run_id, training_run_name) (training_run_step)
      - record: run:training_elapsed_seconds:max
        expr: max by (training_run_id, training_run_name) (training_run_elapsed_time_seconds)
      - record: run:training_samples:sum
        expr: sum by (training_run_id, training_run_name) (training_samples_total)
      - record: run:training_tokens:sum
        expr: sum by (training_run_id, training_run_name) (training_tokens_total)
      - record: run:training_generated_tokens:sum
        expr: sum by (training_run_id, training_run_name) (training_generated_tokens_total)
      - record: run:training_flops:sum
        expr: sum by (training_run_id, training_run_name) (training_flops_total)
      - record: run:training_cost:sum
        expr: sum by (training_run_id, training_run_name) (training_cost_total)
      - record: run:training_device_seconds:sum
        expr: sum by (training_run_id, training_run_name) (training_device_time_seconds_total)
      - record: run:training_learning_rate:mean
        expr: avg by (training_run_id, training_run_name, training_optimizer_index, training_optimizer_group) (training_learning_rate)
      - record: run:training_scalar:mean
        expr: avg by (training_run_id, training_run_name, training_scalar_name) (training_scalar)
      - record: run:training_parameters:sum
        expr: sum by (training_run_id, training_run_name) (max by (training_run_id, training_run_name, training_role_pipeline) (training_model_parameters))
      - record: run:training_progress:ratio
        expr: run:training_step:max / run:training_planned_steps:max
      - record: rank:training_phase:rate5m
        expr: |
          sum by (training_run_id, training_run_name, training_rank, training_phase_name) (rate(training_phase_time_seconds_total[5m]))
            and on (training_run_id, training_rank) rank:training_live:bool
      - record: run:training_phase:rate5m
        expr: avg by (training_run_id, training_run_name, training_phase_name) (rank:training_phase:rate5m)

      # The straggler rule, as `otel-train report` has it. Ranks wait for each other in the backward pass, so a slow
      # one shows in a phase of its own work. First, the shares of time in steps and in the pauses between them.
      - record: rank:training_stepping:rate5m
        expr: |
          sum without (training_phase_name) (rank:training_phase:rate5m{training_phase_name!~"startup|evaluation|checkpoint|stalled"}) > 0
      - record: rank:training_paused:rate5m
        expr: |
          sum without (training_phase_name) (rank:training_phase:rate5m{training_phase_name=~"evaluation|checkpoint"})
            or 0 * rank:training_stepping:rate5m
      # The phases that are compared. A rank exports no series for a phase that it has spent no time in.
      - record: rank:training_compared_phase:rate5m
        expr: |
          rank:training_phase:rate5m{training_phase_name=~"data|forward|other"}
            or label_replace(0 * rank:training_stepping:rate5m, "training_phase_name", "data", "", "")
            or label_replace(0 * rank:training_stepping:rate5m, "training_phase_name", "forward", "", "")
            or label_replace(0 * rank:training_stepping:rate5m, "training_phase_name", "other", "", "")
      # `quantile` interpolates, so take the nearest rank's own value: with two ranks, the baseline is the quicker one.
      - record: run:training_phase_baseline:rate5m
        expr: |
          max without (training_rank) (rank:training_compared_phase:rate5m <= ignoring (training_rank) group_left ()
            1e-9 + quantile without (training_rank) (0.25, rank:training_compared_phase:rate5m))
      - record: run:training_median_backward:rate5m
        expr: |
          min by (training_run_id, training_run_name) (rank:training_phase:rate5m{training_phase_name="backward"}
            >= ignoring (training_rank) group_left ()
            quantile without (training_rank) (0.5, rank:training_phase:rate5m{training_phase_name="backward"}) - 1e-9)
      # The share of a step above the baseline. Outside `data`, a wait for another rank's pause is taken off.
      - record: rank:training_phase_excess:rate5m
        expr: |
          (
            (
              rank:training_compared_phase:rate5m{training_phase_name="data"}
              or rank:training_compared_phase:rate5m - ignoring (training_phase_name) group_left ()
                (max without (training_rank) (rank:training_paused:rate5m)
                  - ignoring (training_rank) group_right () rank:training_paused:rate5m)
            ) - ignoring (training_rank) group_left () run:training_phase_baseline:rate5m
          ) / ignoring (training_phase_name) group_left () rank:training_stepping:rate5m
      # Not where there are too few steps to judge, or the excess is too short to be more than noise. Time outside `data`
      # may be a wait, so it counts only if the peers wait for this rank in their backward pass.
      - record: rank:training_slow_phase:rate5m
        expr: |
          rank:training_phase_excess:rate5m > 0.15
            and ignoring (training_phase_name) rank:training_stepping:rate5m > 0.25
            unless rank:training_phase_excess:rate5m
              <= on (training_run_id) group_left () 0.001 * run:training_steps_per_second:mean
            unless (rank:training_phase_excess:rate5m{training_phase_name!="data"}
              unless 0.5 * rank:training_phase_excess:rate5m < ignoring (training_phase_name) group_left ()
                (run:training_median_backward:rate5m - on (training_run_id, training_run_name) group_right ()
                  sum without (training_phase_name) (rank:training_phase:rate5m{training_phase_name="backward"}))
                / rank:training_stepping:rate5m)
      # If most ranks are slow in a phase other than `data`, they are waiting for the rest.
      - record: rank:training_straggler:rate5m
        expr: |
          rank:training_slow_phase:rate5m unless ignoring (training_rank)
            count without (training_rank) (rank:training_slow_phase:rate5m{training_phase_name!="data"})
              > ignoring (training_phase_name) group_left () 0.5 * count without (training_rank) (rank:training_stepping:rate5m)

      - record: rank:training_stalled:seconds
        expr: rank:training_idle_seconds:max > rank:training_stall_threshold_seconds:max and rank:training_live:bool
      # Not `increase`, which would miss a count that is already in the first sample.
      - record: rank:training_nonfinite_steps:recent
        expr: |
          max by (training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0
            unless training_nonfinite_steps_total == training_nonfinite_steps_total offset 10m)
      - record: rank:training_lost:seconds
        expr: |
          time() - max_over_time(rank:training_last_seen:timestamp[30m]) > 3 * 60
            unless on (training_run_id) max_over_time(training_run_status{training_run_state!="running"}[45m]) > 0
            unless on () min_over_time(up{job="otel-collector"}[4m]) == 0
      # A rank that is scraped directly shows its end only once.
      - record: rank:training_ended:bool
        expr: |
          max by (training_run_id, training_run_name, training_rank, training_run_state)
            (last_over_time(training_run_status{training_run_state!="running"}[5m])) == 1
      - record: rank:training_restarted:bool
        expr: |
          rank:training_live:bool
            and on (training_run_id, training_rank) training_run_info{training_restart_count=~"[1-9].*"}
      # 1 completed, 2 running, 3 interrupted, 4 stalled, 5 not finite, 6 lost, 7 failed.
      # The rank that failed ends first, and its series expire before those of the ranks that its launcher then stops.
      - record: run:training_state:max
        expr: |
          max by (training_run_id, training_run_name) (
            7 * rank:training_ended:bool{training_run_state="failed"}
            or 7 * rank:training_ended:bool
              and on (training_run_id) last_over_time(training_run_status{training_run_state="failed"}[45m]) == 1
            or 3 * rank:training_ended:bool{training_run_state="interrupted"}
            or rank:training_ended:bool{training_run_state="completed"}
            or 6 * sgn(rank:training_lost:seconds)
            or 5 * sgn(rank:training_nonfinite_steps:recent unless rank:training_loss:max) and rank:training_live:bool
            or 4 * sgn(rank:training_stalled:seconds)
            or 2 * rank:training_live:bool
          )
