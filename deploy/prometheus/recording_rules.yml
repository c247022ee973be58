# Written by `make rules`. Change templates/, or the package's schema/thresholds.py, instead.
# `rank:` figures have a run's id and name and the rank; `run:` figures are the whole job's.
groups:
  # Who is at fault. Each rank exports what it is doing, as `training_run_condition`. These rules compare the ranks, and
  # add what no rank can say of itself: that it is silent or dead. A dead rank's series are gone within minutes, so a
  # rule that must remember something reads its own last result.
  - name: training-faults
    interval: 5s
    rules:
      - record: rank:training_last_seen:timestamp
        expr: max by (namespace, training_run_id, training_run_name, training_rank) (timestamp(training_run_elapsed_time_seconds))
      - record: rank:training_heard:timestamp
        expr: |
          rank:training_last_seen:timestamp or rank:training_heard:timestamp > time() - 30 * 60
      # A rank's info changes as it learns of its run, and `topk` keeps one, so that no join can meet two.
      - record: rank:training_labels:info
        expr: |
          0 * topk by (namespace, training_run_id, training_run_name, training_rank) (1, max by (namespace, training_run_id, training_run_name, training_rank, training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name, training_job_attempt, training_job_restarts_left, training_currency, training_record_folder, host_name, training_world_size, training_role_pipeline, training_export_interval) (timestamp(training_run_info)))
            or on (namespace, training_run_id, training_run_name, training_rank) (rank:training_labels:info and on (namespace, training_run_id, training_run_name, training_rank) rank:training_heard:timestamp)
            or on (namespace, training_run_id, training_run_name, training_rank) 0 * rank:training_heard:timestamp
      - record: rank:training_prompt:bool
        expr: group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_labels:info{training_export_interval=~"[0-9]|1[0-5]"})
      - record: run:training_ranks:count
        expr: count by (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp)
      - record: run:training_alone:bool
        expr: run:training_ranks:count == 1 unless on (namespace, training_run_id, training_run_name) rank:training_labels:info{training_world_size!~"1|"}
      - record: run:training_whole:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (count_values by (namespace, training_run_id, training_run_name) ("training_world_size", run:training_ranks:count)
            and on (namespace, training_run_id, training_run_name, training_world_size) rank:training_labels:info)
      # A rank that is scraped directly shows its end only once.
      - record: rank:training_state:bool
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_run_state) (training_run_status) == 1
            or on (namespace, training_run_id, training_run_name, training_rank) (max by (namespace, training_run_id, training_run_name, training_rank, training_run_state)
              (last_over_time(training_run_status[30m]) == 1) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_heard:timestamp)
      - record: rank:training_condition:step
        expr: |
          topk by (namespace, training_run_id, training_run_name, training_rank) (1, max by (namespace, training_run_id, training_run_name, training_rank, training_condition_name, training_phase_name, training_collective_name, training_condition_after_loop, error_type, training_condition_location, training_condition_waits, training_condition_overdue, training_condition_neighbour_gone) (training_run_condition
              and timestamp(training_run_condition) >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_last_seen:timestamp))
            or (rank:training_condition:step and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_heard:timestamp unless rank:training_last_seen:timestamp))
      - record: rank:training_running:timestamp
        expr: rank:training_heard:timestamp and on (namespace, training_run_id, training_run_name, training_rank) rank:training_state:bool{training_run_state="running"}
      - record: rank:training_live:bool
        expr: sgn(rank:training_running:timestamp) unless ((time() - rank:training_heard:timestamp > 75 and on (namespace, training_run_id, training_run_name, training_rank) rank:training_prompt:bool) or time() - rank:training_heard:timestamp > 180)
      # A rank that has ended stays for a moment, so that even the shortest run is recorded.
      - record: rank:training_current:timestamp
        expr: |
          rank:training_last_seen:timestamp
            and (rank:training_live:bool or time() - rank:training_last_seen:timestamp < 1 * 60)
      # Prometheus repeats a gauge's last value for five minutes. One that was not in its rank's latest export, such as
      # the loss while it is NaN, is left out. A scrape that fails takes a rank's series away at once, and changes nothing.
      - record: rank:training_idle_seconds:max
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank) (training_run_idle_time_seconds and timestamp(training_run_idle_time_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
            or (rank:training_idle_seconds:max and rank:training_live:bool unless rank:training_last_seen:timestamp)
      - record: rank:training_overdue:seconds
        expr: |
          rank:training_idle_seconds:max - max by (namespace, training_run_id, training_run_name, training_rank) (training_run_stall_threshold_seconds and timestamp(training_run_stall_threshold_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
            or (rank:training_overdue:seconds and rank:training_live:bool unless rank:training_last_seen:timestamp)
      # A Collector that has never answered is not in use. One whose pod is gone has no `up` at all, and its successor
      # has another address.
      - record: collector:training_heard:timestamp
        expr: |
          time() * group by (namespace, job, instance) (max_over_time(up{job="otel-collector"}[1m]) == 1)
            or last_over_time(collector:training_heard:timestamp[12h]) and on (namespace, job, instance) up{job="otel-collector"}
            or last_over_time(collector:training_heard:timestamp[12h]) > time() - 12 * 3600
      - record: collector:training_down:bool
        expr: |
          sgn(collector:training_heard:timestamp and on (namespace, job, instance) up{job="otel-collector"} == 0
            or collector:training_heard:timestamp == on () group_left () max(collector:training_heard:timestamp)
              unless on () up{job="otel-collector"} == 1)
      # A Collector that is down, or has only just started, has heard of nobody.
      - record: collector:training_blind:bool
        expr: |
          group(max_over_time(collector:training_down:bool[1m]) or otelcol_process_uptime_seconds_total{job="otel-collector"} < 1 * 60)
      - record: rank:training_lost:seconds
        expr: |
          time() - rank:training_running:timestamp unless rank:training_live:bool
            unless on (namespace, training_run_id, training_run_name) rank:training_state:bool{training_run_state!="running"}
            unless on () collector:training_blind:bool

      # When a run failed, was stopped or fell silent. One that is heard from again, with no such end, was only cut off.
      - record: rank:training_stopped:timestamp
        expr: |
          rank:training_heard:timestamp
            and on (namespace, training_run_id, training_run_name, training_rank) rank:training_state:bool{training_run_state=~"failed|interrupted"}
      - record: run:training_over:timestamp
        expr: |
          (
            run:training_over:timestamp
            or min by (namespace, training_run_id, training_run_name) (rank:training_stopped:timestamp)
            or max by (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp) and on (namespace, training_run_id, training_run_name) rank:training_lost:seconds
          ) > time() - 12 * 3600
            unless on (namespace, training_run_id, training_run_name) ((rank:training_live:bool or rank:training_state:bool{training_run_state="completed"})
              unless on (namespace, training_run_id, training_run_name) rank:training_stopped:timestamp)
      - record: run:training_labels:info
        expr: |
          topk by (namespace, training_run_id, training_run_name) (1, max by (namespace, training_run_id, training_run_name, training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name, training_job_attempt, training_job_restarts_left, training_currency, training_record_folder) (rank:training_labels:info))
            or on (namespace, training_run_id, training_run_name) (run:training_labels:info and on (namespace, training_run_id, training_run_name) run:training_over:timestamp)
      - record: run:training_start:timestamp
        expr: |
          (run:training_start:timestamp
            or min by (namespace, training_run_id, training_run_name) (timestamp(training_run_elapsed_time_seconds) - training_run_elapsed_time_seconds))
            and on (namespace, training_run_id, training_run_name) run:training_labels:info
      # Only a later attempt of the very same job is a restart. Other jobs may have its name.
      - record: run:training_restarted:bool
        expr: |
          (
            run:training_restarted:bool
            or group by (namespace, training_run_id, training_run_name) (run:training_labels:info
              + on (namespace, training_run_id, training_run_name) group_left () max by (namespace, training_run_id, training_run_name) (run:training_start:timestamp
                or label_replace(run:training_over:timestamp - 15, "bound", "end", "", ""))
              < on (namespace, training_job_key) group_left () max by (namespace, training_job_key) (run:training_start:timestamp
                + on (namespace, training_run_id, training_run_name) group_left (training_job_key) run:training_labels:info{training_job_attempt=~"later|unknown"}))
          ) and run:training_over:timestamp

      # How far each rank has got in each process group. One that is ahead in any group waits, whatever it says of
      # itself. So, then, does one that can't tell and holds up no group.
      - record: rank:training_issued:last
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_collective_group) (training_collective_issued
              and timestamp(training_collective_issued) >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_last_seen:timestamp)
            or (rank:training_issued:last and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_heard:timestamp unless rank:training_last_seen:timestamp))
      - record: rank:training_calls:last
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_collective_group) (training_collective_checksum
              and timestamp(training_collective_checksum) >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_last_seen:timestamp)
            or (rank:training_calls:last and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_heard:timestamp unless rank:training_last_seen:timestamp))
      - record: rank:training_behind:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_issued:last < on (namespace, training_run_id, training_run_name, training_collective_group) group_left () max by (namespace, training_run_id, training_run_name, training_collective_group) (rank:training_issued:last))
      - record: rank:training_victim:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"waiting"} or rank:training_condition:step{training_condition_waits="yes"}
            or rank:training_issued:last > on (namespace, training_run_id, training_run_name, training_collective_group) group_left () min by (namespace, training_run_id, training_run_name, training_collective_group) (rank:training_issued:last)
            or (rank:training_condition:step{training_condition_waits=~"maybe|likely"} and on (namespace, training_run_id, training_run_name, training_rank) rank:training_issued:last and on (namespace, training_run_id, training_run_name) rank:training_behind:bool
              unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_behind:bool))

      # Where one rank has not joined, its number is what the others' numbers lack of their full sum.
      - record: rank:training_absent:bool
        expr: |
          count_values by (namespace, training_run_id, training_run_name) ("training_rank",
            (count by (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank) (training_rendezvous_rank)
              and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="init_process_group"}) + 1) * count by (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank) (training_rendezvous_rank)
              and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="init_process_group"}) / 2 - sum by (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank) (training_rendezvous_rank)
              and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="init_process_group"}))
            and on (namespace, training_run_id, training_run_name) (count_values by (namespace, training_run_id, training_run_name) ("training_world_size", count by (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank) (training_rendezvous_rank)
              and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="init_process_group"}) + 1)
              and on (namespace, training_run_id, training_run_name, training_world_size) rank:training_labels:info)
            unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_heard:timestamp

      # Hangs. The culprit is the rank that has fallen silent while the others stand still, or else the one that is not
      # waiting itself.
      - record: rank:training_waiting:timestamp
        expr: rank:training_running:timestamp and rank:training_live:bool and rank:training_victim:bool
      - record: run:training_held_up:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (rank:training_waiting:timestamp and rank:training_idle_seconds:max > 20.0)
      # Not a victim that only looks busy, since it spins.
      - record: rank:training_working:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"busy"}) unless rank:training_victim:bool
      - record: rank:training_long_stall:bool
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"stalled"}) and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_stopped:timestamp or rank:training_lost:seconds
            or rank:training_overdue:seconds > 12 and rank:training_live:bool)
            unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool
      # A rank that can't see its waits stands still whoever is at fault, unless it is the one that is behind.
      - record: rank:training_no_victim:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_waits=""}
            or rank:training_condition:step{training_condition_waits="maybe"} and on (namespace, training_run_id, training_run_name, training_rank) rank:training_behind:bool
            or rank:training_condition:step{training_condition_waits="maybe", training_phase_name=~"data|checkpoint"}
              unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_issued:last
          ) unless rank:training_victim:bool
      # Between its steps, a rank may be waiting for the result of another's work.
      # Ranks that stall together say at different moments that it has lasted, so the first to say so is not named alone.
      - record: rank:training_own_stall:bool
        expr: |
          (max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"stalled"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_no_victim:bool
              unless on (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"stalled", training_phase_name="other"}
                and on (namespace, training_run_id, training_run_name) (rank:training_working:bool and rank:training_live:bool)))
            and on (namespace, training_run_id, training_run_name) (rank:training_long_stall:bool and on (namespace, training_run_id, training_run_name, training_rank) rank:training_no_victim:bool
              unless on (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"stalled", training_phase_name="other"}
                and on (namespace, training_run_id, training_run_name) (rank:training_working:bool and rank:training_live:bool)))
      - record: rank:training_witness:timestamp
        expr: |
          rank:training_waiting:timestamp or rank:training_running:timestamp and rank:training_idle_seconds:max > 20.0
            and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_waits=~"maybe|likely"} or rank:training_condition:step{training_condition_name=~"stalled"})
      # A save may hold the interpreter's lock, and so export nothing. After a gap, the waiting ranks may be back first.
      - record: rank:training_frozen:bool
        expr: |
          ((max by (namespace, training_run_id, training_run_name) (rank:training_witness:timestamp) - on (namespace, training_run_id, training_run_name) group_right () rank:training_running:timestamp > 20 and on (namespace, training_run_id, training_run_name, training_rank) rank:training_prompt:bool) or max by (namespace, training_run_id, training_run_name) (rank:training_witness:timestamp) - on (namespace, training_run_id, training_run_name) group_right () rank:training_running:timestamp > 75)
            and on (namespace, training_run_id, training_run_name) count_over_time(training_run_condition{training_condition_name=~"waiting|stalled|busy"}[3m]) >= 3
            unless on (namespace, training_run_id, training_run_name, training_rank) (rank:training_victim:bool or rank:training_condition:step{training_condition_name=~"stalled"} or rank:training_condition:step{training_condition_name=~"busy"} and on (namespace, training_run_id, training_run_name, training_rank) (time() - rank:training_heard:timestamp < 300.0)
              or rank:training_condition:step{training_condition_waits=~"maybe|likely"} unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_behind:bool)
            unless on (namespace, training_run_id, training_run_name) (rank:training_condition:step{training_condition_name=~"busy", training_condition_waits=""} and on (namespace, training_run_id, training_run_name, training_rank) (time() - rank:training_heard:timestamp < 300.0))
            unless on () collector:training_blind:bool
      - record: run:training_busy:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (rank:training_running:timestamp unless on (namespace, training_run_id, training_run_name, training_rank) (rank:training_victim:bool or rank:training_condition:step{training_condition_name=~"idle"}))
      # Last come ranks that poll for what no rank is left to provide, and so keep the rest waiting.
      - record: rank:training_hung:bool
        expr: |
          rank:training_frozen:bool
          or on (namespace, training_run_id, training_run_name) rank:training_own_stall:bool
          or on (namespace, training_run_id, training_run_name) (
            max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"idle"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_no_victim:bool
            or on (namespace, training_run_id, training_run_name) max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"waiting", training_collective_name=~"a poll for a file|a call to a store"})
          ) and on (namespace, training_run_id, training_run_name) (run:training_held_up:bool unless run:training_busy:bool)
          or on (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"idle"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_no_victim:bool
            and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_running:timestamp
                and on (namespace, training_run_id, training_run_name) (rank:training_stopped:timestamp or rank:training_lost:seconds and rank:training_victim:bool)
              or (rank:training_lost:seconds or rank:training_stopped:timestamp) and on (namespace, training_run_id, training_run_name) rank:training_victim:bool))
          or on (namespace, training_run_id, training_run_name) (rank:training_absent:bool and on (namespace, training_run_id, training_run_name) rank:training_overdue:seconds > 0)
      # With nobody to name: all wait, or the stalled ones can't tell. A rank that is not heard of may just start late.
      - record: run:training_hung:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (rank:training_long_stall:bool unless on (namespace, training_run_id, training_run_name) rank:training_working:bool)
          or (run:training_held_up:bool unless run:training_busy:bool) and (run:training_whole:bool
            or group by (namespace, training_run_id, training_run_name) (rank:training_overdue:seconds > 0))
            unless on (namespace, training_run_id, training_run_name) rank:training_condition:step{training_condition_name=~"waiting", training_phase_name="startup", training_condition_overdue=""}
      # A rank that does nothing may only be waiting for storage, so it gets a warning first. Not once any rank is gone.
      - record: run:training_due:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (
            rank:training_frozen:bool or rank:training_stopped:timestamp or rank:training_lost:seconds
            or rank:training_absent:bool
            or (rank:training_condition:step{training_condition_name=~"stalled|idle"} unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool) and on (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_overdue="yes"}
                or rank:training_overdue:seconds > 112.0)
            or rank:training_waiting:timestamp
              unless on (namespace, training_run_id, training_run_name) (rank:training_condition:step{training_condition_name=~"stalled|idle"} unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool)
              unless on (namespace, training_run_id, training_run_name) (rank:training_condition:step{training_condition_name=~"waiting"} unless on (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_overdue="yes"}
                or rank:training_overdue:seconds > 112.0))
          )
      - record: rank:training_standstill:bool
        expr: |
          rank:training_hung:bool and rank:training_absent:bool
          or on (namespace, training_run_id, training_run_name) ((rank:training_hung:bool and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_hung:bool) < run:training_ranks:count
              or run:training_alone:bool))
              or on (namespace, training_run_id, training_run_name) topk by (namespace, training_run_id, training_run_name) (1, group without (training_rank) (rank:training_hung:bool)))
          or on (namespace, training_run_id, training_run_name) run:training_hung:bool

      # Ranks out of step: some have left their loop, or wait at a barrier, and the rest are held up elsewhere.
      - record: rank:training_step:last
        expr: max by (namespace, training_run_id, training_run_name, training_rank) (last_over_time(training_steps_total[30m]))
      - record: rank:training_left_loop:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"waiting|interrupted", training_condition_after_loop="yes"}
            or rank:training_condition:step{training_condition_after_loop="yes"} and on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool
            or rank:training_state:bool{training_run_state="completed"})
      - record: rank:training_held_in_loop:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"peer_failed|interrupted", training_condition_after_loop=""}
            or rank:training_condition:step{training_condition_after_loop=""} and on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool)
      - record: run:training_split_by_loop:bool
        expr: |
          count by (namespace, training_run_id, training_run_name) (rank:training_left_loop:bool) + count by (namespace, training_run_id, training_run_name) (rank:training_held_in_loop:bool)
            == run:training_ranks:count
            and on (namespace, training_run_id, training_run_name) (run:training_held_up:bool and on (namespace, training_run_id, training_run_name) (rank:training_waiting:timestamp and rank:training_held_in_loop:bool)
              or rank:training_condition:step{training_condition_name=~"peer_failed", training_phase_name=~"data|forward|backward"})
            and 0 < max by (namespace, training_run_id, training_run_name) (rank:training_step:last and rank:training_left_loop:bool)
              <= min by (namespace, training_run_id, training_run_name) (rank:training_step:last and rank:training_held_in_loop:bool)
      - record: run:training_split_at_barrier:bool
        expr: |
          run:training_held_up:bool and run:training_whole:bool
            and count by (namespace, training_run_id, training_run_name) (rank:training_victim:bool
              unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name=~"|a poll for a file|a call to a store"}) == run:training_ranks:count
            and count by (namespace, training_run_id, training_run_name) (rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="barrier"}) < run:training_ranks:count
      # They have issued as many collectives, and those differ in name or size.
      - record: rank:training_odd_calls:last
        expr: |
          rank:training_calls:last != on (namespace, training_run_id, training_run_name, training_collective_group) group_left () quantile by (namespace, training_run_id, training_run_name, training_collective_group) (0.5, rank:training_calls:last)
            and on (namespace, training_run_id, training_run_name, training_collective_group) max by (namespace, training_run_id, training_run_name, training_collective_group) (rank:training_issued:last) == min by (namespace, training_run_id, training_run_name, training_collective_group) (rank:training_issued:last)
            and on (namespace, training_run_id, training_run_name) (rank:training_witness:timestamp and rank:training_idle_seconds:max > 20.0 or rank:training_stopped:timestamp)
            unless on (namespace, training_run_id, training_run_name) rank:training_condition:step{training_condition_name=~"busy|idle|stalled", training_condition_waits=""}
      # The minority. In an even split, only ranks that have left their loop.
      - record: rank:training_out_of_step:bool
        expr: |
          ((rank:training_left_loop:bool and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_left_loop:bool) <= 0.5 * run:training_ranks:count
              or run:training_alone:bool))
            or on (namespace, training_run_id, training_run_name) rank:training_held_in_loop:bool) and on (namespace, training_run_id, training_run_name) run:training_split_by_loop:bool
          or on (namespace, training_run_id, training_run_name) group by (namespace, training_run_id, training_run_name, training_rank) (
            (rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="barrier"} and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="barrier"}) <= 0.499999 * run:training_ranks:count
              or run:training_alone:bool))
            or ((rank:training_victim:bool unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="barrier"}) and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) ((rank:training_victim:bool unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"waiting", training_collective_name="barrier"})) <= 0.499999 * run:training_ranks:count
              or run:training_alone:bool))
          ) and on (namespace, training_run_id, training_run_name) run:training_split_at_barrier:bool
          or on (namespace, training_run_id, training_run_name) group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_odd_calls:last and on (namespace, training_run_id, training_run_name, training_collective_group)
            count by (namespace, training_run_id, training_run_name, training_collective_group) (rank:training_odd_calls:last) < 0.5 * count by (namespace, training_run_id, training_run_name, training_collective_group) (rank:training_calls:last))

      # Endings. A rank that fails on a lost connection, or that the launcher stops, is no cause.
      - record: rank:training_failed:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"failed"})
      # Its error has taken it to a collective in a `finally` block.
      - record: rank:training_raised:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank, error_type) (rank:training_condition:step{training_condition_name=~"waiting", error_type!=""}) and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank, error_type) (rank:training_condition:step{training_condition_name=~"waiting", error_type!=""})) < run:training_ranks:count
              or run:training_alone:bool)
            and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_victim:bool) == run:training_ranks:count)
            and on (namespace, training_run_id, training_run_name) (run:training_held_up:bool or run:training_over:timestamp)
      - record: rank:training_suspect:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank, training_phase_name, error_type) (rank:training_condition:step{training_condition_name=~"library_failed"} unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool)
          or group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_state:bool{training_run_state="failed"}
            unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step)
      - record: rank:training_vanished:bool
        expr: |
          sgn(rank:training_running:timestamp < on (namespace, training_run_id, training_run_name) group_left () (run:training_over:timestamp + 1))
            and on (namespace, training_run_id, training_run_name) rank:training_stopped:timestamp
            unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_victim:bool
      # With no launcher to stop them, the peers of a dead rank are aborted by their watchdog, and report no end either.
      # They have said that they stood still, and the dead rank has not. A scrape may miss a word that comes so late.
      - record: rank:training_outlived:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_victim:bool or rank:training_condition:step{training_condition_waits=~"maybe|likely"}) and on (namespace, training_run_id, training_run_name, training_rank) (
            last_over_time(training_run_idle_time_seconds[30m]) > 10 or last_over_time(training_run_idle_time_seconds[30m]) > 2.5
              unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_labels:info{training_export_interval="0"})
      - record: rank:training_dead:bool
        expr: |
          rank:training_vanished:bool
            and ((rank:training_vanished:bool * on (namespace, training_run_id, training_run_name) group_left () (time() - run:training_over:timestamp) > 30 and on (namespace, training_run_id, training_run_name, training_rank) rank:training_prompt:bool) or rank:training_vanished:bool * on (namespace, training_run_id, training_run_name) group_left () (time() - run:training_over:timestamp) > 75)
            unless on () collector:training_blind:bool
          or on (namespace, training_run_id, training_run_name) (sgn(rank:training_lost:seconds) unless on (namespace, training_run_id, training_run_name, training_rank) (rank:training_outlived:bool or rank:training_condition:step))
            and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_outlived:bool) >= 0.5 * run:training_ranks:count)
      # Ranks that waited have gone with no end, as at NCCL's timeout, and the launcher has then stopped the rest.
      - record: run:training_aborted:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (rank:training_running:timestamp and rank:training_victim:bool)
            and on (namespace, training_run_id, training_run_name) rank:training_stopped:timestamp
            unless on (namespace, training_run_id, training_run_name) (rank:training_running:timestamp > on (namespace, training_run_id, training_run_name) group_left () (run:training_over:timestamp + 1))
            unless on () collector:training_blind:bool
      # A signal reaches the ranks one by one, and the last may fail on the lost connection before it comes.
      - record: run:training_preempted:bool
        expr: |
          min by (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"interrupted"})
            unless on (namespace, training_run_id, training_run_name) (rank:training_suspect:bool or rank:training_dead:bool)
            unless min by (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"peer_failed"})
              <= min by (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"interrupted"})
      - record: run:training_settled:bool
        expr: |
          time() - run:training_over:timestamp > 15
            unless on (namespace, training_run_id, training_run_name) ((rank:training_vanished:bool unless rank:training_dead:bool)
              unless on (namespace, training_run_id, training_run_name) rank:training_failed:bool)

      # One verdict for each run, the first that holds. It names no rank where that would be all, or a guess.
      - record: rank:training_verdict:bool
        expr: |
          (
            label_replace(group by (namespace, training_run_id, training_run_name) (rank:training_condition:step{training_condition_name=~"timed_out"}), "training_fault", "timed_out", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(rank:training_failed:bool and on (namespace, training_run_id, training_run_name) (run:training_ranks:count == 1 unless run:training_whole:bool)
              or on (namespace, training_run_id, training_run_name) ((rank:training_failed:bool and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_failed:bool) < run:training_ranks:count
              or run:training_alone:bool))
              or on (namespace, training_run_id, training_run_name) topk by (namespace, training_run_id, training_run_name) (1, group without (training_rank) (rank:training_failed:bool))), "training_fault", "failed", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(group by (namespace, training_run_id, training_run_name) (rank:training_odd_calls:last) and on (namespace, training_run_id, training_run_name) rank:training_dead:bool, "training_fault", "desynchronized", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(rank:training_dead:bool and on (namespace, training_run_id, training_run_name) (count by (namespace, training_run_id, training_run_name) (rank:training_dead:bool) < run:training_ranks:count
              or run:training_alone:bool)
              unless on (namespace, training_run_id, training_run_name) (rank:training_own_stall:bool or rank:training_dead:bool and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"idle"}
                or count by (namespace, training_run_id, training_run_name) (rank:training_dead:bool) > 0.5 * run:training_ranks:count), "training_fault", "killed", "", "")
          ) and on (namespace, training_run_id, training_run_name) run:training_settled:bool
          or on (namespace, training_run_id, training_run_name) (
            label_replace(rank:training_raised:bool, "training_fault", "failed", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(rank:training_out_of_step:bool
              or on (namespace, training_run_id, training_run_name) (run:training_split_at_barrier:bool or group by (namespace, training_run_id, training_run_name) (rank:training_odd_calls:last)), "training_fault", "desynchronized", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_frozen:bool)
                and on (namespace, training_run_id, training_run_name) rank:training_condition:step{training_condition_neighbour_gone="yes"}, "training_fault", "killed", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(rank:training_standstill:bool{training_rank!=""} and on (namespace, training_run_id, training_run_name) run:training_due:bool
              or on (namespace, training_run_id, training_run_name) (rank:training_no_victim:bool and on (namespace, training_run_id, training_run_name, training_rank) rank:training_condition:step{training_condition_name=~"interrupted"}
                and on (namespace, training_run_id, training_run_name) run:training_aborted:bool)
              or on (namespace, training_run_id, training_run_name) (rank:training_standstill:bool and run:training_due:bool or run:training_aborted:bool), "training_fault", "stalled", "", "")
          ) unless on (namespace, training_run_id, training_run_name) (run:training_over:timestamp unless run:training_settled:bool)
          or on (namespace, training_run_id, training_run_name) (
            label_replace(rank:training_suspect:bool and on (namespace, training_run_id, training_run_name) count by (namespace, training_run_id, training_run_name) (rank:training_suspect:bool) == 1
              or on (namespace, training_run_id, training_run_name) group by (namespace, training_run_id, training_run_name) (rank:training_state:bool{training_run_state="failed"})
              unless on (namespace, training_run_id, training_run_name) run:training_preempted:bool, "training_fault", "failed", "", "")
            or on (namespace, training_run_id, training_run_name) label_replace(group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_lost:seconds) and on (namespace, training_run_id, training_run_name) run:training_alone:bool
              or on (namespace, training_run_id, training_run_name) group by (namespace, training_run_id, training_run_name) (rank:training_lost:seconds or rank:training_dead:bool), "training_fault", "lost", "", "")
          ) and on (namespace, training_run_id, training_run_name) run:training_settled:bool
      # Once a run is over its verdict stands, so the way in which a hung job was ended is no second incident.
      # So does a culprit, until the ranks move again.
      - record: rank:training_fault:timestamp
        expr: |
          rank:training_fault:timestamp and on (namespace, training_run_id, training_run_name) run:training_over:timestamp
          or rank:training_fault:timestamp{training_rank!=""} and on (namespace, training_run_id, training_run_name) (rank:training_idle_seconds:max > 20.0 and rank:training_live:bool)
          or on (namespace, training_run_id, training_run_name) (time() + 0 * ((rank:training_verdict:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
          or on (namespace, training_run_id, training_run_name) time() + 0 * (rank:training_verdict:bool and on (namespace, training_run_id, training_run_name, training_rank) rank:training_absent:bool)
      # Ranks that were idle together wake at different moments, so the last of them is not named at the first look.
      - record: rank:training_idle:bool
        expr: |
          rank:training_standstill:bool unless on (namespace, training_run_id, training_run_name) (run:training_due:bool or rank:training_fault:timestamp
            or rank:training_idle:bool{training_rank=""} and on (namespace, training_run_id, training_run_name) rank:training_standstill:bool{training_rank!=""})

  - name: training
    interval: 10s
    rules:
      - record: rank:training_loss:max
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank) (training_loss and timestamp(training_loss)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_gradient_norm:mean
        expr: |
          avg by (namespace, training_run_id, training_run_name) (training_gradient_norm and timestamp(training_gradient_norm)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_steps_per_second:mean
        expr: |
          avg by (namespace, training_run_id, training_run_name) (training_step_throughput_per_second and timestamp(training_step_throughput_per_second)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_samples_per_second:sum
        expr: |
          sum by (namespace, training_run_id, training_run_name) (training_sample_throughput_per_second and timestamp(training_sample_throughput_per_second)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_tokens_per_second:sum
        expr: |
          sum by (namespace, training_run_id, training_run_name) (training_token_throughput_per_second and timestamp(training_token_throughput_per_second)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_mfu:mean
        expr: |
          avg by (namespace, training_run_id, training_run_name) (training_mfu_ratio and timestamp(training_mfu_ratio)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_remaining_seconds:max
        expr: |
          max by (namespace, training_run_id, training_run_name) (training_run_remaining_time_seconds and timestamp(training_run_remaining_time_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_seconds_to_limit:max
        expr: |
          max by (namespace, training_run_id, training_run_name) (training_run_time_to_limit_seconds and timestamp(training_run_time_to_limit_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_projected_cost:sum
        expr: |
          sum by (namespace, training_run_id, training_run_name) (training_run_projected_cost and timestamp(training_run_projected_cost)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_checkpoint_age_seconds:min
        expr: |
          min by (namespace, training_run_id, training_run_name) (training_checkpoint_age_seconds and timestamp(training_checkpoint_age_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: run:training_loss:mean
        expr: |
          avg by (namespace, training_run_id, training_run_name) (rank:training_loss:max)
            unless on (training_run_id) (rank:training_current:timestamp
              and on (training_run_id, training_rank) training_nonfinite_steps_total > 0 unless rank:training_loss:max)

      - record: run:training_step:max
        expr: max by (namespace, training_run_id, training_run_name) (training_run_step)
      - record: run:training_elapsed_seconds:max
        expr: max by (namespace, training_run_id, training_run_name) (training_run_elapsed_time_seconds)
      - record: run:training_cost:sum
        expr: sum by (namespace, training_run_id, training_run_name) (training_cost_total)
      - record: run:training_learning_rate:mean
        expr: avg by (namespace, training_run_id, training_run_name, training_optimizer_index, training_optimizer_group) (training_learning_rate)
      - record: run:training_scalar:mean
        expr: avg by (namespace, training_run_id, training_run_name, training_scalar_name) (training_scalar)
      - record: run:training_progress:ratio
        expr: |
          run:training_step:max / max by (namespace, training_run_id, training_run_name) (training_run_planned_steps and timestamp(training_run_planned_steps)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
      - record: rank:training_phase:rate5m
        expr: |
          sum by (namespace, training_run_id, training_run_name, training_rank, training_phase_name) (rate(training_phase_time_seconds_total[5m]))
            and on (training_run_id, training_rank) rank:training_live:bool
      - record: run:training_phase:rate5m
        expr: avg by (namespace, training_run_id, training_run_name, training_phase_name) (rank:training_phase:rate5m)

      # Stragglers by phase times alone, for ranks whose waits are not all timed. Ranks wait for each other in the
      # backward pass, so a slow one shows in a phase of its own work. First, the shares of time in steps and pauses.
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
          min by (namespace, training_run_id, training_run_name) (rank:training_phase:rate5m{training_phase_name="backward"}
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
      # Not where there are too few steps to judge, or the excess is within the ranks' noise. Time outside `data` may
      # be a wait, so it counts only if the peers wait for this rank in their backward pass.
      - record: rank:training_slow_phase:rate5m
        expr: |
          rank:training_phase_excess:rate5m > 0.15
            and ignoring (training_phase_name) rank:training_stepping:rate5m > 0.25
            unless rank:training_phase_excess:rate5m
              <= on (namespace, training_run_id, training_run_name) group_left () 0.001 * run:training_steps_per_second:mean
            unless on (namespace, training_run_id, training_run_name) run:training_steps_per_second:mean < 14 / 300
            unless rank:training_phase_excess:rate5m <= on (namespace, training_run_id, training_run_name) group_left ()
              quantile by (namespace, training_run_id, training_run_name) (0.5, training_step_work_margin_seconds) * run:training_steps_per_second:mean
            unless (rank:training_phase_excess:rate5m{training_phase_name!="data"}
              unless 0.5 * rank:training_phase_excess:rate5m < ignoring (training_phase_name) group_left ()
                (run:training_median_backward:rate5m - on (namespace, training_run_id, training_run_name) group_right ()
                  sum without (training_phase_name) (rank:training_phase:rate5m{training_phase_name="backward"}))
                / rank:training_stepping:rate5m)
      # If most ranks are slow in a phase other than `data`, they are waiting for the rest.
      - record: rank:training_straggler:rate5m
        expr: |
          rank:training_slow_phase:rate5m unless ignoring (training_rank)
            count without (training_rank) (rank:training_slow_phase:rate5m{training_phase_name!="data"})
              > ignoring (training_phase_name) group_left () 0.5 * count without (training_rank) (rank:training_stepping:rate5m)

      # Stragglers by each rank's own work in its latest steps, among the ranks that have the same work.
      # A wait for a CPU that every rank has explains no difference between them.
      - record: rank:training_work_margin:seconds
        expr: |
          topk by (namespace, training_run_id, training_run_name, training_rank) (1, max by (namespace, training_run_id, training_run_name, training_rank, training_peer_group, training_timed_waits)
            (training_step_work_margin_seconds and timestamp(training_step_work_margin_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp))
            - on (namespace, training_run_id, training_run_name) group_left () (min by (namespace, training_run_id, training_run_name) (training_step_cpu_wait_seconds and timestamp(training_step_cpu_wait_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
              or 0 * run:training_ranks:count)
            and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool
      - record: rank:training_phase_work:seconds
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name) (training_step_work_seconds and timestamp(training_step_work_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
            + on (namespace, training_run_id, training_run_name, training_rank) group_left (training_peer_group, training_timed_waits) 0 * rank:training_work_margin:seconds
      - record: rank:training_work:seconds
        expr: sum without (training_phase_name) (rank:training_phase_work:seconds)
      - record: rank:training_work_but_forward:seconds
        expr: sum without (training_phase_name) (rank:training_phase_work:seconds{training_phase_name!="forward"})
      - record: run:training_step_work:max
        expr: max by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds)
      # `quantile` interpolates, so take the nearest rank's own value: with two ranks, the baseline is the quicker one.
      - record: rank:training_phase_work_excess:seconds
        expr: |
          rank:training_phase_work:seconds - on (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) group_left ()
            max by (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) (rank:training_phase_work:seconds <= on (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) group_left ()
            1e-9 + quantile by (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) (0.25, rank:training_phase_work:seconds))
      # Where every wait is timed, all of a step counts, under the phase with the most excess. Elsewhere a phase may
      # hide a wait, so each is judged alone. Under DDP, time after backward counts if the others wait for it in forward
      # or backward, and it can't be a wait for another rank's pauses.
      - record: rank:training_work_excess:seconds
        expr: |
          0 * topk by (namespace, training_run_id, training_run_name, training_rank) (1, rank:training_phase_work_excess:seconds{training_timed_waits="all"})
            + on (namespace, training_run_id, training_run_name, training_rank) group_left () (rank:training_work:seconds - on (namespace, training_run_id, training_run_name, training_peer_group) group_left ()
              max by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds <= on (namespace, training_run_id, training_run_name, training_peer_group) group_left ()
            1e-9 + quantile by (namespace, training_run_id, training_run_name, training_peer_group) (0.25, rank:training_work:seconds)))
          or rank:training_phase_work_excess:seconds{training_timed_waits!="all", training_phase_name=~"data|forward"}
          or rank:training_phase_work_excess:seconds{training_timed_waits="some", training_phase_name="backward"}
          or (rank:training_phase_work_excess:seconds{training_timed_waits="some", training_phase_name=~"optimizer|other"} < on (namespace, training_run_id, training_run_name, training_rank) group_left ()
              (rank:training_work_but_forward:seconds - on (namespace, training_run_id, training_run_name, training_peer_group) group_left ()
                max by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work_but_forward:seconds <= on (namespace, training_run_id, training_run_name, training_peer_group) group_left ()
            1e-9 + quantile by (namespace, training_run_id, training_run_name, training_peer_group) (0.25, rank:training_work_but_forward:seconds))) / 0.5
            unless on (namespace, training_run_id, training_run_name) rank:training_paused:rate5m > 0.02)
      - record: rank:training_slow_work:ratio
        expr: |
          (rank:training_work_excess:seconds > 0.001
            > on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_work_margin:seconds
            > on (namespace, training_run_id, training_run_name, training_peer_group) group_left () quantile by (namespace, training_run_id, training_run_name, training_peer_group) (0.5, rank:training_work_margin:seconds)
          ) / on (namespace, training_run_id, training_run_name, training_peer_group) group_left () run:training_step_work:max > 0.1
          unless rank:training_work_excess:seconds{training_timed_waits!="all"}
            <= on (namespace, training_run_id, training_run_name, training_peer_group) group_left () 0.15 * run:training_step_work:max
      # With those that have half of a slow rank's excess: of ranks that wait alike, only one may be past the limit.
      - record: run:training_slow_ranks:ratio
        expr: |
          count by (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) (rank:training_work_excess:seconds > on (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) group_left ()
              min by (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) (rank:training_work_excess:seconds and rank:training_slow_work:ratio) / 2)
            / on (namespace, training_run_id, training_run_name, training_peer_group) group_left () count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds)
      # On GPUs, the phases that hold no collective on any of the peers are their own work.
      - record: rank:training_wait_free_work:seconds
        expr: |
          (rank:training_phase_work:seconds and on (namespace, training_run_id, training_run_name, training_rank, training_phase_name) timestamp(training_step_work_seconds{training_wait_free="yes"})
              >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp) unless on (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) (rank:training_phase_work:seconds unless (rank:training_phase_work:seconds and on (namespace, training_run_id, training_run_name, training_rank, training_phase_name) timestamp(training_step_work_seconds{training_wait_free="yes"})
              >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp))
      - record: rank:training_slow_wait_free:ratio
        expr: |
          0 * topk by (namespace, training_run_id, training_run_name, training_rank) (1, rank:training_phase_work_excess:seconds and rank:training_wait_free_work:seconds)
            + on (namespace, training_run_id, training_run_name, training_rank) group_left () ((sum without (training_phase_name) (rank:training_wait_free_work:seconds) - on (namespace, training_run_id, training_run_name, training_peer_group) group_left () max by (namespace, training_run_id, training_run_name, training_peer_group) (sum without (training_phase_name) (rank:training_wait_free_work:seconds) <= on (namespace, training_run_id, training_run_name, training_peer_group) group_left ()
            1e-9 + quantile by (namespace, training_run_id, training_run_name, training_peer_group) (0.25, sum without (training_phase_name) (rank:training_wait_free_work:seconds)))
              > 0.001 > on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_work_margin:seconds
              > on (namespace, training_run_id, training_run_name, training_peer_group) group_left () quantile by (namespace, training_run_id, training_run_name, training_peer_group) (0.5, rank:training_work_margin:seconds)
            ) / on (namespace, training_run_id, training_run_name, training_peer_group) group_left () run:training_step_work:max > 0.1)
      # Only the first phase that has a slow rank, and only if few are: the rest may be waiting for them.
      - record: rank:training_slow_in_phase:ratio
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_phase_name) (
            rank:training_slow_work:ratio{training_timed_waits="all"}
              unless on (namespace, training_run_id, training_run_name, training_peer_group) (count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_slow_work:ratio{training_phase_name!="data"}) > 2
                > 0.5 * count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds))
            or (rank:training_slow_wait_free:ratio
              unless on (namespace, training_run_id, training_run_name, training_peer_group) (count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_slow_wait_free:ratio) > 2
                > 0.5 * count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds)))
            or on (namespace, training_run_id, training_run_name, training_peer_group) (
              rank:training_slow_work:ratio{training_timed_waits!="all", training_phase_name="data"}
              or on (namespace, training_run_id, training_run_name, training_peer_group) rank:training_slow_work:ratio{training_timed_waits!="all", training_phase_name="forward"}
              or on (namespace, training_run_id, training_run_name, training_peer_group) rank:training_slow_work:ratio{training_timed_waits!="all", training_phase_name="backward"}
            ) unless on (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) (
              run:training_slow_ranks:ratio{training_phase_name="forward"} >= 0.5
                unless on (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work_excess:seconds{training_timed_waits="some", training_phase_name="forward"} > 0
                  < on (namespace, training_run_id, training_run_name, training_rank) group_left () (rank:training_work:seconds - on (namespace, training_run_id, training_run_name, training_peer_group) group_left ()
                    min by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds)) / 0.5
                  and on (namespace, training_run_id, training_run_name, training_peer_group) count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds) == 2)
              or run:training_slow_ranks:ratio{training_phase_name="backward"} > 0.5)
            or on (namespace, training_run_id, training_run_name, training_peer_group) (topk by (namespace, training_run_id, training_run_name, training_rank) (1, rank:training_slow_work:ratio{training_timed_waits="some", training_phase_name=~"optimizer|other"})
              unless on (namespace, training_run_id, training_run_name, training_peer_group, training_phase_name) run:training_slow_ranks:ratio > 0.5)
          )
          or on (namespace, training_run_id, training_run_name) (
            rank:training_straggler:rate5m{training_phase_name="data"}
            or on (namespace, training_run_id, training_run_name) rank:training_straggler:rate5m{training_phase_name="forward"}
            or on (namespace, training_run_id, training_run_name) rank:training_straggler:rate5m{training_phase_name="other"}
          ) and rank:training_straggler:rate5m offset 2m and rank:training_straggler:rate5m offset 4m
            unless on (namespace, training_run_id, training_run_name) (rank:training_work_margin:seconds{training_timed_waits="all"}
              or count by (namespace, training_run_id, training_run_name) (run:training_step_work:max) > 1 or rank:training_labels:info{training_role_pipeline!=""})

      # Slow GPUs, by their time for work that has no wait in it, among the ranks that have work of the same shapes.
      - record: rank:training_gpu_work:seconds
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_gpu_work_kind, training_gpu_work_shapes) (training_gpu_work_seconds and timestamp(training_gpu_work_seconds)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
            + on (namespace, training_run_id, training_run_name, training_rank) group_left (training_peer_group) 0 * rank:training_work_margin:seconds
      - record: rank:training_gpu_baseline:seconds
        expr: |
          0 * rank:training_gpu_work:seconds + on (namespace, training_run_id, training_run_name, training_peer_group, training_gpu_work_kind, training_gpu_work_shapes) group_left () (
            max by (namespace, training_run_id, training_run_name, training_peer_group, training_gpu_work_kind, training_gpu_work_shapes) (rank:training_gpu_work:seconds <= on (namespace, training_run_id, training_run_name, training_peer_group, training_gpu_work_kind, training_gpu_work_shapes) group_left ()
            1e-9 + quantile by (namespace, training_run_id, training_run_name, training_peer_group, training_gpu_work_kind, training_gpu_work_shapes) (0.25, rank:training_gpu_work:seconds))
            and count by (namespace, training_run_id, training_run_name, training_peer_group, training_gpu_work_kind, training_gpu_work_shapes) (rank:training_gpu_work:seconds) > 1)
      - record: rank:training_slow_gpu:ratio
        expr: |
          1 - 1 / max by (namespace, training_run_id, training_run_name, training_rank, training_peer_group) (
            sum without (training_gpu_work_shapes) (rank:training_gpu_work:seconds and rank:training_gpu_baseline:seconds)
              / sum without (training_gpu_work_shapes) (rank:training_gpu_baseline:seconds) > 1 + 0.1)
      # Where a GPU is slow, a rank that is slow outside `data` may only be waiting for it.
      - record: rank:training_straggler:ratio
        expr: |
          rank:training_slow_in_phase:ratio{training_phase_name="data"}
          or on (namespace, training_run_id, training_run_name, training_rank) max by (namespace, training_run_id, training_run_name, training_rank) (rank:training_slow_gpu:ratio
            unless on (namespace, training_run_id, training_run_name, training_peer_group) (count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_slow_gpu:ratio) > 2
              > 0.5 * count by (namespace, training_run_id, training_run_name, training_peer_group) (rank:training_work:seconds)))
          or (rank:training_slow_in_phase:ratio unless on (namespace, training_run_id, training_run_name) rank:training_slow_gpu:ratio)
      - record: rank:training_peer_wait:rate5m
        expr: |
          sum by (namespace, training_run_id, training_run_name, training_rank) (rate(training_peer_wait_time_seconds_total[5m])) and rank:training_live:bool

      # Replicas whose checksums were taken at one point, and differ in both halves from those of the median replica.
      - record: rank:training_replica_checksum:max
        expr: |
          max by (namespace, training_run_id, training_run_name, training_rank, training_replica_group, training_replica_part) (training_replica_checksum and timestamp(training_replica_checksum)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp)
            and on (namespace, training_run_id, training_run_name, training_replica_group) (max by (namespace, training_run_id, training_run_name, training_replica_group) (training_replica_position)
              == min by (namespace, training_run_id, training_run_name, training_replica_group) (training_replica_position))
      - record: rank:training_odd_halves:count
        expr: |
          count by (namespace, training_run_id, training_run_name, training_rank) (abs(rank:training_replica_checksum:max / ignoring (training_rank) group_left ()
            quantile without (training_rank) (0.5, rank:training_replica_checksum:max) - 1) > 0.0001 / 2)
      # Where no majority agrees, some rank is still the median of each half. The rest are then no more at fault.
      - record: rank:training_replica_differs:bool
        expr: |
          sgn((rank:training_odd_halves:count == count by (namespace, training_run_id, training_run_name, training_rank) (rank:training_replica_checksum:max))
            or rank:training_odd_halves:count and on (namespace, training_run_id, training_run_name) (rank:training_odd_halves:count == count by (namespace, training_run_id, training_run_name, training_rank) (rank:training_replica_checksum:max)) and on (namespace, training_run_id, training_run_name)
              count by (namespace, training_run_id, training_run_name) (rank:training_odd_halves:count) > 0.5 * run:training_ranks:count)
          or (rank:training_replica_differs:bool and rank:training_live:bool
            unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_replica_checksum:max)

      - record: rank:training_ended:bool
        expr: |
          rank:training_state:bool{training_run_state!="running"} and on (namespace, training_run_id, training_run_name, training_rank) (time() - rank:training_heard:timestamp < 5 * 60)
      # With a fixed run id, the attempts are one run that is over several times.
      - record: job:training_failures:count
        expr: |
          sum by (namespace, training_job_key) (
            (1 + changes(run:training_over:timestamp[60m])
              and max_over_time(run:training_over:timestamp[60m]) > time() - 60 * 60
              and on (namespace, training_run_id, training_run_name) last_over_time(rank:training_fault:timestamp{training_fault!="timed_out"}[60m]))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key) run:training_labels:info{training_job_key!=""})
      # 1 completed, 2 running, 3 interrupted, 4 stalled, 5 not finite, 6 lost, 7 failed.
      # The rank that failed ends first, and its series expire before those of the ranks that its launcher then stops.
      # A slow start that was no training after all ends as completed, with no step.
      - record: run:training_state:max
        expr: |
          max by (namespace, training_run_id, training_run_name) (
            (
              7 * group by (namespace, training_run_id, training_run_name) (rank:training_state:bool{training_run_state="failed"}) and on (namespace, training_run_id, training_run_name) rank:training_ended:bool
                unless on (namespace, training_run_id, training_run_name) (rank:training_fault:timestamp{training_fault=~"killed|timed_out"} or run:training_preempted:bool)
            )
            or 6 * sgn(rank:training_fault:timestamp{training_fault=~"lost|killed"} and on (namespace, training_run_id, training_run_name) run:training_ranks:count)
            or 3 * rank:training_ended:bool{training_run_state="interrupted"}
            or rank:training_ended:bool{training_run_state="completed"} unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_step:last == 0
            or 5 * sgn(max by (namespace, training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0
            unless training_nonfinite_steps_total == training_nonfinite_steps_total offset 10m) unless rank:training_loss:max) and rank:training_live:bool
            or 4 * sgn(rank:training_fault:timestamp{training_fault=~"stalled|desynchronized"}) and on (namespace, training_run_id, training_run_name) rank:training_live:bool
            or 2 * rank:training_live:bool
          )

      # The findings that take a comparison of the ranks, or time, come from their alerts. So both name the same rank.
      - record: run:training_alerted:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_finding, training_alert, training_rank, host_name, training_phase_name, hw_id) (
            label_replace(ALERTS{alertname=~"TrainingStraggler", alertstate="firing"}, "training_finding", "straggler", "", "")
            or label_replace(ALERTS{alertname=~"TrainingGpu(Lost|MemoryErrors|Xid|Throttled)", alertstate="firing"}, "training_finding", "gpu_fault", "", "")
            or label_replace(ALERTS{alertname=~"TrainingInputBound", alertstate="firing"}, "training_finding", "input_bound", "", "")
            or label_replace(ALERTS{alertname=~"TrainingGcBound", alertstate="firing"}, "training_finding", "gc_bound", "", "")
            or label_replace(ALERTS{alertname=~"TrainingCpuStarved", alertstate="firing"}, "training_finding", "cpu_starved", "", "")
            or label_replace(ALERTS{alertname=~"TrainingNotLearning", alertstate="firing"}, "training_finding", "not_learning", "", "")
            or label_replace(ALERTS{alertname=~"TrainingReplicasDiffer", alertstate="firing"}, "training_finding", "replicas_differ", "", "")
          )
      # The step from which a finding stands, and then one 0 if it passes. One that ends only because a rank has ended
      # or is silent gets no 0, so the last value says how the run was last seen.
      - record: run:training_finding:step
        expr: |
          min by (namespace, training_run_id, training_run_name, training_finding) (label_replace(training_mistake_step and timestamp(training_mistake_step)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp, "training_finding", "$1", "training_mistake_kind", "(.*)"))
          or min by (namespace, training_run_id, training_run_name, training_finding) (label_replace(training_speed_finding_step and timestamp(training_speed_finding_step)
            >= on (namespace, training_run_id, training_run_name, training_rank) group_left () rank:training_current:timestamp, "training_finding", "$1", "training_speed_finding_kind", "(.*)"))
          or on (namespace, training_run_id, training_run_name, training_finding) (
            (last_over_time(run:training_finding:step{training_alert!=""}[12h]) > 0) and run:training_alerted:bool
            or run:training_alerted:bool * on (namespace, training_run_id, training_run_name) group_left () run:training_step:max)
          or 0 * (last_over_time(run:training_finding:step{training_alert=""}[12h]) > 0)
            and on (namespace, training_run_id, training_run_name) count by (namespace, training_run_id, training_run_name) (rank:training_current:timestamp and on (namespace, training_run_id, training_run_name, training_rank) training_run_elapsed_time_seconds) == run:training_ranks:count
          or 0 * (last_over_time(run:training_finding:step{training_alert!=""}[12h]) > 0)
            and on (namespace, training_run_id, training_run_name) count by (namespace, training_run_id, training_run_name) (rank:training_live:bool and on (namespace, training_run_id, training_run_name, training_rank) training_run_elapsed_time_seconds) == run:training_ranks:count

  # Who used what. Each minute's use is recorded by owner, so the sum over any range is cheap and counts short runs too.
  - name: training-accounts
    interval: 1m
    rules:
      - record: run:training_devices:sum
        expr: sum by (namespace, training_run_id, training_run_name) (last_over_time(training_device_time_seconds_total[30m]) / (last_over_time(training_run_elapsed_time_seconds[30m]) > 0))
      # All ranks wait while one saves, evaluates or stalls. A run that is over has lost its work since its last save.
      - record: run:training_used:total
        expr: |
          label_replace(sum by (namespace, training_run_id, training_run_name) (last_over_time(training_device_time_seconds_total[30m])), "training_item", "device", "", "")
          or label_replace(sum by (namespace, training_run_id, training_run_name) (last_over_time(training_cost_total[30m])), "training_item", "cost", "", "")
          or label_replace(run:training_devices:sum * avg by (namespace, training_run_id, training_run_name) (last_over_time(training_phase_time_seconds_total{training_phase_name="startup"}[30m])), "training_item", "startup", "", "")
          or label_replace(run:training_devices:sum * avg by (namespace, training_run_id, training_run_name) (last_over_time(training_phase_time_seconds_total{training_phase_name="data"}[30m])), "training_item", "data", "", "")
          or label_replace(run:training_devices:sum * max by (namespace, training_run_id, training_run_name) (last_over_time(training_phase_time_seconds_total{training_phase_name="checkpoint"}[30m])), "training_item", "checkpoint", "", "")
          or label_replace(run:training_devices:sum * max by (namespace, training_run_id, training_run_name) (last_over_time(training_phase_time_seconds_total{training_phase_name="evaluation"}[30m])), "training_item", "evaluation", "", "")
          or label_replace(run:training_devices:sum * max by (namespace, training_run_id, training_run_name) (last_over_time(training_phase_time_seconds_total{training_phase_name="stalled"}[30m])), "training_item", "stalled", "", "")
          or label_replace(run:training_devices:sum * (min by (namespace, training_run_id, training_run_name) (last_over_time(training_checkpoint_age_seconds[30m]))
              or max by (namespace, training_run_id, training_run_name) (sum by (namespace, training_run_id, training_run_name, training_rank) (last_over_time(training_phase_time_seconds_total{training_phase_name!~"startup|evaluation|checkpoint|stalled"}[30m]))))
            and (time() - run:training_over:timestamp > 1 * 60), "training_item", "unsaved", "", "")
      - record: run:training_used:increase1m
        expr: |
          clamp_min(run:training_used:total
            - (last_over_time(run:training_used:counted[12h]) or 0 * run:training_used:total), 0)
      - record: run:training_used:counted
        expr: run:training_used:total
      - record: run:training_device_seconds:increase1m
        expr: max by (namespace, training_run_id, training_run_name) (run:training_used:increase1m{training_item="device"})
      - record: owner:training_used:increase1m
        expr: |
          sum by (training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name, training_currency, training_item) (
            (
              run:training_used:increase1m
              or label_replace(run:training_device_seconds:increase1m * max by (namespace, training_run_id, training_run_name) (rank:training_straggler:ratio), "training_item", "straggler", "", "")
              or label_replace(run:training_device_seconds:increase1m and on (namespace, training_run_id, training_run_name) rank:training_fault:timestamp
                unless on (namespace, training_run_id, training_run_name) (run:training_over:timestamp or rank:training_condition:step{training_condition_name=~"stalled"}), "training_item", "hung", "", "")
              or label_replace(run:training_device_seconds:increase1m * last_over_time(run:training_mfu:mean[2m]), "training_item", "mfu", "", "")
              or label_replace(run:training_device_seconds:increase1m and last_over_time(run:training_mfu:mean[2m]), "training_item", "with_mfu", "", "")
            ) + on (namespace, training_run_id, training_run_name) group_left (training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name, training_currency) run:training_labels:info
          )
      - record: rank:training_culprit:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, host_name) (
            max_over_time(rank:training_fault:timestamp{host_name!=""}[1m]) > time() - 2 * 60
            or max_over_time(ALERTS{alertname=~"TrainingStraggler|TrainingGpu.*", alertstate="firing", host_name!=""}[1m])
          ) + on (namespace, training_run_id, training_run_name) group_left (training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
