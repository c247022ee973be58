# Written by `make rules`. Change templates/, or the package's schema/thresholds.py, instead.
groups:
  # These only pick from what is recorded, so they can look often.
  - name: training-incidents
    interval: 2s
    rules:
      - record: run:training_excused:bool
        expr: |
          run:training_restarted:bool
          or sgn(time() - run:training_over:timestamp < 2 * 60)
            and on (namespace, training_run_id, training_run_name) run:training_labels:info{training_job_restarts_left=~"[1-9].*"}
            unless on (namespace, training_run_id, training_run_name) rank:training_fault:timestamp{training_fault=~"stalled|desynchronized"}
      # A NaN spreads with the gradients, so the ranks that had it first are named. Not in a pipeline, where only the
      # last stage has a loss. Each rank's first step is kept for as long as any rank's NaN is recent, since their series
      # go stale one after another. An alert that explains why a run is over stays for as long as that one does.
      - record: rank:training_first_nonfinite:step
        expr: |
          (
            rank:training_first_nonfinite:step and on (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0
            unless training_nonfinite_steps_total == training_nonfinite_steps_total offset 10m)
              or rank:training_running:timestamp unless on (namespace, training_run_id, training_run_name) (training_run_elapsed_time_seconds or run:training_over:timestamp))
            or (max by (namespace, training_run_id, training_run_name, training_rank) (training_first_nonfinite_step) or 0 * max by (namespace, training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0))
              and max by (namespace, training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0
            unless training_nonfinite_steps_total == training_nonfinite_steps_total offset 10m)
          ) unless on (namespace, training_run_id, training_run_name) run:training_restarted:bool
      - record: rank:training_diverged:step
        expr: |
          rank:training_diverged:step and on (namespace, training_run_id, training_run_name) (run:training_settled:bool unless run:training_restarted:bool)
          or on (namespace, training_run_id, training_run_name) (
            rank:training_first_nonfinite:step == on (namespace, training_run_id, training_run_name) group_left () min by (namespace, training_run_id, training_run_name) (rank:training_first_nonfinite:step)
          ) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool or count by (namespace, training_run_id, training_run_name) (rank:training_first_nonfinite:step
              == on (namespace, training_run_id, training_run_name) group_left () min by (namespace, training_run_id, training_run_name) (rank:training_first_nonfinite:step)) < run:training_ranks:count
            unless on (namespace, training_run_id, training_run_name) rank:training_labels:info{training_role_pipeline!=""})
          or on (namespace, training_run_id, training_run_name) min by (namespace, training_run_id, training_run_name) (rank:training_first_nonfinite:step)
          or on (namespace, training_run_id, training_run_name) (rank:training_diverged:step and on (namespace, training_run_id, training_run_name) (run:training_over:timestamp unless run:training_restarted:bool))
      # A GPU's alert silences that of the hang or the death which it causes, and stays for as long as that one does. On a
      # run that carries on it ends, so that it can't silence a later hang.
      - record: rank:training_gpu_fault:bool
        expr: |
          ((label_replace(group by (namespace, training_run_id, training_run_name, training_rank, hw_id) (hw_status{hw_state="failed"} > 0
              unless hw_status{hw_state="failed"} == hw_status{hw_state="failed"} offset 10m), "training_fault", "gpu_lost", "", "")
            or label_replace(group by (namespace, training_run_id, training_run_name, training_rank, hw_id) (hw_errors_total{error_type="uncorrected"} > 0
              unless hw_errors_total{error_type="uncorrected"} == hw_errors_total{error_type="uncorrected"} offset 10m), "training_fault", "gpu_memory", "", "")
            or label_replace(group by (namespace, training_run_id, training_run_name, training_rank, hw_id, training_gpu_xid) (training_gpu_xid_errors_total{training_gpu_xid!~"11|13|25|31|32|37|38|43|44|45|63|66|67|68|69|80|92|93|106|107|121|137|141|152|153|154|157|160|161|162|163|164|165"} > 0
              unless training_gpu_xid_errors_total{training_gpu_xid!~"11|13|25|31|32|37|38|43|44|45|63|66|67|68|69|80|92|93|106|107|121|137|141|152|153|154|157|160|161|162|163|164|165"} == training_gpu_xid_errors_total{training_gpu_xid!~"11|13|25|31|32|37|38|43|44|45|63|66|67|68|69|80|92|93|106|107|121|137|141|152|153|154|157|160|161|162|163|164|165"} offset 10m), "training_fault", "gpu_xid", "", "")) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0))
          or (rank:training_gpu_fault:bool and on (namespace, training_run_id, training_run_name) (run:training_over:timestamp or rank:training_fault:timestamp))
      # A GPU's fault is the one page for the hang, failure or NaN that soon follows, and not for any that comes later.
      - record: run:training_explained_by_gpu:bool
        expr: |
          group by (namespace, training_run_id, training_run_name) (rank:training_gpu_fault:bool
            unless last_over_time(rank:training_gpu_fault:bool[1h] offset 10m))
          or run:training_explained_by_gpu:bool and on (namespace, training_run_id, training_run_name) rank:training_gpu_fault:bool
            and on (namespace, training_run_id, training_run_name) (rank:training_fault:timestamp or run:training_over:timestamp)
      # What a page leads to. Each is one series for a run or its culprit, and stays for as long as the page does.
      - record: rank:training_blamed:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_fault:timestamp{training_fault!~"killed|lost|timed_out"})
            or on (namespace, training_run_id, training_run_name) group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_idle:bool)
      # With no rank named, only a line that the ranks agree on.
      - record: rank:training_location:timestamp
        expr: |
          (
            rank:training_location:timestamp and on (namespace, training_run_id, training_run_name) run:training_over:timestamp
            or on (namespace, training_run_id, training_run_name, training_rank) time() * group by (namespace, training_run_id, training_run_name, training_rank, training_condition_location) (rank:training_condition:step{training_condition_name=~"stalled|idle|waiting|failed|library_failed", training_condition_location!=""})
            or on (namespace, training_run_id, training_run_name, training_rank) time() * (group by (namespace, training_run_id, training_run_name, training_condition_location) (rank:training_condition:step{training_condition_name=~"stalled|idle|waiting|failed|library_failed", training_condition_location!=""})
              and on (namespace, training_run_id, training_run_name) count by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_condition_location) (rank:training_condition:step{training_condition_name=~"stalled|idle|waiting|failed|library_failed", training_condition_location!=""})) == 1)
          ) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_blamed:bool
      # The latest good checkpoint of any rank. That rank may withdraw it, but not by falling silent, and may not have
      # seen another rank's NaN.
      - record: rank:training_resume:step
        expr: |
          topk by (namespace, training_run_id, training_run_name) (1, (
            max by (namespace, training_run_id, training_run_name, training_rank, training_checkpoint_pattern) (training_checkpoint_resume_step
              and timestamp(training_checkpoint_resume_step) >= on (namespace, training_run_id, training_run_name, training_rank) group_left ()
                max by (namespace, training_run_id, training_run_name, training_rank) (timestamp(training_run_elapsed_time_seconds)))
            or (rank:training_resume:step unless on (namespace, training_run_id, training_run_name, training_rank) training_run_elapsed_time_seconds)
          ) < on (namespace, training_run_id, training_run_name) group_left () (
            min by (namespace, training_run_id, training_run_name) (training_first_nonfinite_step or rank:training_diverged:step > 0)
            or Inf * group by (namespace, training_run_id, training_run_name) (run:training_labels:info)
          ))

      - alert: TrainingLossNotFinite
        expr: |
          (((rank:training_diverged:step unless on (namespace, training_run_id, training_run_name) run:training_explained_by_gpu:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5s
        labels: { severity: critical, training_alert: TrainingLossNotFinite }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the loss was NaN or infinite{{ if $value }} at step {{ $value | printf "%.0f" }}{{ end }}
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Stop the job, before later checkpoints overwrite good ones. If a rank is named, look at its batch and its GPU. Otherwise lower the learning rate, clip gradients or stop using fp16."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=1
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingStalled
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"stalled"}) unless on (namespace, training_run_id, training_run_name) run:training_excused:bool unless on (namespace, training_run_id, training_run_name) run:training_explained_by_gpu:bool)
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingStalled }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has stopped making progress{{ with $labels.training_phase_name }} in phase {{ . }}{{ end }}
          location: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_location:timestamp{%s, training_rank=%q})" $run $labels.training_rank | query }}{{ .Labels.training_condition_location }}{{ end }}
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Look at the line in the alert, or run otel-train report. In phase data, check the storage and the dataset\u0027s line. If no rank is named, check the network. Then restart from the last checkpoint."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=3
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingIdle
        expr: |
          (((rank:training_idle:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: warning, training_alert: TrainingIdle }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has made no progress, and is doing nothing{{ with $labels.training_phase_name }} in phase {{ . }}{{ end }}
          location: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_location:timestamp{%s, training_rank=%q})" $run $labels.training_rank | query }}{{ .Labels.training_condition_location }}{{ end }}
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Look at the line in the alert. If the pause is intended, do nothing, or raise OTEL_TRAIN_STALL_TIMEOUT."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=14
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingDesynchronized
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"desynchronized"}) unless on (namespace, training_run_id, training_run_name) run:training_excused:bool)
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingDesynchronized }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            out of step with the other ranks
          location: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_location:timestamp{%s, training_rank=%q})" $run $labels.training_rank | query }}{{ .Labels.training_condition_location }}{{ end }}
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "End the job. Give every rank the same number of batches, and look for a collective that only some ranks call. otel-train report shows the calls that differ."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=4
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingFailed
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"failed"}) unless on (namespace, training_run_id, training_run_name) run:training_excused:bool unless on (namespace, training_run_id, training_run_name) run:training_explained_by_gpu:bool)
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingFailed }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            failed{{ with $labels.error_type }} with {{ . }}{{ end }}{{ with $labels.training_phase_name }} in phase {{ . }}{{ end }}. This alert ends when the job restarts, or after 12 hours even if nobody has fixed it
          location: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_location:timestamp{%s, training_rank=%q})" $run $labels.training_rank | query }}{{ .Labels.training_condition_location }}{{ end }}
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Read the traceback on the named rank\u0027s stderr, or run otel-train report on the record. Then resume from the checkpoint."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=5
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingLost
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"killed|lost"}) unless on (namespace, training_run_id, training_run_name) run:training_excused:bool unless on (namespace, training_run_id, training_run_name) run:training_explained_by_gpu:bool)
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingLost }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ if eq $labels.training_fault "killed" }}was killed or has crashed{{ else }}has stopped sending metrics, and reported no end{{ end }}. This alert ends when the job restarts, or after 12 hours even if nobody has fixed it
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Ask the scheduler how the job ended, and look in dmesg on the named host for the out-of-memory killer. After a crash, otel-train report shows the Python stack."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=6
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingTimedOut
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"timed_out"}) unless on (namespace, training_run_id, training_run_name) run:training_excused:bool)
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: warning, training_alert: TrainingTimedOut }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the job's time limit ended it. This alert ends when the job restarts, or after 12 hours even if nobody has fixed it
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Submit the job again from its last checkpoint, with a longer limit if you can."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=16
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuLost
        expr: |
          (rank:training_gpu_fault:bool{training_fault="gpu_lost"})
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingGpuLost }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} has fallen off the bus
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Drain the machine, which needs a reset, and resume the job elsewhere."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=10
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuMemoryErrors
        expr: |
          (rank:training_gpu_fault:bool{training_fault="gpu_memory"})
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingGpuMemoryErrors }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} has uncorrected memory errors
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Drain the machine, check nvidia-smi -q -d ECC,ROW_REMAPPER, and resume elsewhere from a checkpoint that is older than the error."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=11
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuXid
        expr: |
          (rank:training_gpu_fault:bool{training_fault="gpu_xid"})
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical, training_alert: TrainingGpuXid }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} has had Xid {{ $labels.training_gpu_xid }}
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Look the number up in NVIDIA\u0027s Xid catalogue, and read dmesg on that host. Most Xids call for a reset of the GPU."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=12
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingStraggler
        expr: |
          ((((rank:training_straggler:ratio) unless on (namespace, training_run_id, training_run_name, training_rank) ((rank:training_heard:timestamp or run:training_ranks:count)
              and on (namespace, training_run_id, training_run_name) last_over_time(ALERTS{alertname=~"TrainingStraggler", alertstate="firing"}[10m])
              and on (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp unless (rank:training_live:bool and rank:training_last_seen:timestamp))
              unless on (namespace, training_run_id, training_run_name, training_rank) last_over_time(ALERTS{alertname=~"TrainingStraggler", alertstate="firing"}[10m]))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 40s
        labels: { severity: warning, training_alert: TrainingStraggler }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ with $labels.training_phase_name }}is slower than the other ranks in phase {{ . }}{{ else }}has a slower GPU than the other ranks{{ end }}, by {{ $value | humanizePercentage }} of a step
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "In phase data, compare that host\u0027s storage and free CPUs, and the length of its samples. In phase other, look for work that only this rank does, such as logging. Otherwise compare its GPU\u0027s clock and temperature, and look for another process on that GPU."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=15
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      # An alert also ends when it expires, is replaced, or loses sight of its run. That must not be sent as a recovery.
      - record: alert:training_quick_ended:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_job_key, training_alert) (last_over_time(ALERTS{alertname=~"TrainingLossNotFinite|TrainingStalled|TrainingIdle|TrainingDesynchronized|TrainingFailed|TrainingLost|TrainingTimedOut|TrainingGpuLost|TrainingGpuMemoryErrors|TrainingGpuXid|TrainingStraggler", alertstate="firing"}[10m]))
            unless on (namespace, training_run_id, training_run_name, training_job_key, training_alert) ALERTS{alertname=~"TrainingLossNotFinite|TrainingStalled|TrainingIdle|TrainingDesynchronized|TrainingFailed|TrainingLost|TrainingTimedOut|TrainingGpuLost|TrainingGpuMemoryErrors|TrainingGpuXid|TrainingStraggler", alertstate="firing"}
      - record: alert:training_quick_recovered:bool
        expr: |
          alert:training_quick_ended:bool and (
            alert:training_quick_recovered:bool
            or alert:training_quick_ended:bool and on (namespace, training_run_id, training_run_name) run:training_restarted:bool
            or alert:training_quick_ended:bool{training_alert!~"Training(ValueNotFinite|LossSpike|MemoryGrowing|ThroughputDrop|GpuLost|GpuMemoryErrors|GpuXid)"} and on (namespace, training_run_id, training_run_name) (rank:training_live:bool and on (namespace, training_run_id, training_run_name, training_rank) training_run_elapsed_time_seconds
              unless on (namespace, training_run_id, training_run_name) (rank:training_fault:timestamp or run:training_over:timestamp or run:training_explained_by_gpu:bool))
          ) unless on (namespace, training_run_id, training_run_name, training_job_key, training_alert) ALERTS{alertname=~"TrainingLossNotFinite|TrainingStalled|TrainingIdle|TrainingDesynchronized|TrainingFailed|TrainingLost|TrainingTimedOut|TrainingGpuLost|TrainingGpuMemoryErrors|TrainingGpuXid|TrainingStraggler"}
      - alert: TrainingNotRecovered
        expr: alert:training_quick_ended:bool unless alert:training_quick_recovered:bool
        labels: { severity: none, training_rules: quick }
        annotations:
          summary: "{{ $labels.training_alert }} has ended, with no sign that the run or its rank has recovered"
          description: "Route alerts with the severity none to a receiver that does nothing, and copy the inhibit rules of the shipped alertmanager.yml."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=30

  - name: training-alerts
    interval: 10s
    rules:
      # The rank that every attempt blames, and its host if that is always the same. A name once dropped stays so.
      - record: job:training_blamed:bool
        expr: |
          group by (namespace, training_job_key, training_rank, host_name) ((last_over_time(rank:training_fault:timestamp{training_fault!="timed_out"}[60m])
              > time() - 60 * 60) + on (namespace, training_run_id, training_run_name) group_left (training_job_key) run:training_labels:info)
            and on (namespace, training_job_key) job:training_failures:count
      - record: job:training_culprit:bool
        expr: |
          job:training_blamed:bool and on (namespace, training_job_key) count by (namespace, training_job_key) (job:training_blamed:bool) == 1
            unless on (namespace, training_job_key) ALERTS{alertname=~"TrainingCrashLoop", alertstate="firing", host_name=""}
          or on (namespace, training_job_key) group without (host_name) (job:training_blamed:bool)
            and on (namespace, training_job_key) count by (namespace, training_job_key) (group without (host_name) (job:training_blamed:bool)) == 1
            unless on (namespace, training_job_key) ALERTS{alertname=~"TrainingCrashLoop", alertstate="firing", training_rank=""}
          or on (namespace, training_job_key) sgn(job:training_failures:count)
      - alert: TrainingCrashLoop
        expr: |
          (job:training_failures:count >= 3)
            * on (namespace, training_job_key) group_right () job:training_culprit:bool
            + on (namespace, training_job_key) group_left (training_run_name, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name)
            topk by (namespace, training_job_key) (1, run:training_labels:info)
        labels: { severity: critical, training_alert: TrainingCrashLoop }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }}{{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has failed {{ $value }} times in 60 minutes
          location: >-
            {{ $run := "training_run_id=`-`, training_run_id=``" }}{{ range printf "topk(1, last_over_time(rank:training_fault:timestamp[60m] offset 5s) and on (training_run_id, training_run_name) run:training_labels:info{training_job_key=%q})" $labels.training_job_key | query }}{{ $run = printf "training_run_id=%q, training_run_name=%q" .Labels.training_run_id .Labels.training_run_name }}{{ end }}{{ range printf "topk(1, last_over_time(rank:training_location:timestamp{%s, training_rank=%q}[60m]))" $run $labels.training_rank | query }}{{ .Labels.training_condition_location }}{{ end }}
          checkpoint: >-
            {{ $run := "training_run_id=`-`, training_run_id=``" }}{{ range printf "topk(1, last_over_time(rank:training_fault:timestamp[60m] offset 5s) and on (training_run_id, training_run_name) run:training_labels:info{training_job_key=%q})" $labels.training_job_key | query }}{{ $run = printf "training_run_id=%q, training_run_name=%q" .Labels.training_run_id .Labels.training_run_name }}{{ end }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := "training_run_id=`-`, training_run_id=``" }}{{ range printf "topk(1, last_over_time(rank:training_fault:timestamp[60m] offset 5s) and on (training_run_id, training_run_name) run:training_labels:info{training_job_key=%q})" $labels.training_job_key | query }}{{ $run = printf "training_run_id=%q, training_run_name=%q" .Labels.training_run_id .Labels.training_run_name }}{{ end }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Stop the restarts. If a rank and its host are named, read that rank\u0027s traceback, and exclude the host unless the script is at fault. Otherwise look at the job\u0027s runs on the Fleet dashboard."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=7
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingValueNotFinite
        expr: |
          (((((max by (namespace, training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingValueNotFinite", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (max by (namespace, training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5s
        labels: { severity: critical, training_alert: TrainingValueNotFinite }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.training_scalar_name }} was NaN or infinite
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "For a gradient norm, stop the job and lower the learning rate. For a metric, look for an empty evaluation set or a division by zero."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=2
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingReplicasDiffer
        expr: |
          (((group by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"unsynchronized"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool)
            or on (namespace, training_run_id, training_run_name) (((rank:training_replica_differs:bool) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (rank:training_replica_differs:bool) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingReplicasDiffer", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (rank:training_replica_differs:bool))) unless on (namespace, training_run_id, training_run_name, training_rank) ((rank:training_heard:timestamp or run:training_ranks:count)
              and on (namespace, training_run_id, training_run_name) last_over_time(ALERTS{alertname=~"TrainingReplicasDiffer", alertstate="firing"}[10m])
              and on (namespace, training_run_id, training_run_name) (rank:training_heard:timestamp unless (rank:training_live:bool and rank:training_last_seen:timestamp))
              unless on (namespace, training_run_id, training_run_name, training_rank) last_over_time(ALERTS{alertname=~"TrainingReplicasDiffer", alertstate="firing"}[10m]))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 30s
        labels: { severity: critical, training_alert: TrainingReplicasDiffer }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the replicas do not hold the same weights
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Stop the job, since each rank is training a model of its own. Call the DDP wrapper and not its .module, leave no_sync() before each update, and give every rank the same optimizer settings."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=8
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingNotLearning
        expr: |
          (((((group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"not_learning"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"not_learning"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingNotLearning", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"not_learning"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool)) unless on (namespace, training_run_id, training_run_name, training_rank) rank:training_labels:info{training_role_pipeline!=""}) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 90s
        labels: { severity: critical, training_alert: TrainingNotLearning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            most optimizer updates leave the weights unchanged
          checkpoint: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_resume:step{%s})" $run | query }}{{ $before := 0.0 }}
            {{- if match "\\{step-1" .Labels.training_checkpoint_pattern }}{{ $before = printf "vector(%f - 1)" .Value | query | first | value }}{{ end }}
            {{- $format := .Labels.training_checkpoint_pattern | reReplaceAll "%" "%%" | reReplaceAll "\\{step(:(\\d+))?\\}" "%${2}.0[1]f" | reReplaceAll "\\{step-1(:(\\d+))?\\}" "%${2}.0[2]f" }}
            {{- printf (print (or $format "a save whose path is not known") "%[3]s") .Value $before "" }}{{ if .Value }}, from step {{ printf "%.0f" .Value }}{{ end }}{{ end }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Stop the job. otel-train report says whether the cause is the gradient scaler, the learning rate or missing gradients."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=9
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingSilentMistake
        expr: |
          (((min by (namespace, training_run_id, training_run_name, training_mistake_kind) (training_mistake_step and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool)) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: warning, training_alert: TrainingSilentMistake }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has the silent mistake {{ $labels.training_mistake_kind }} since step {{ $value | printf "%.0f" }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Read the evidence and the remedy in otel-train report, or on the job\u0027s stderr. Fix the script and start again. If the script does that on purpose, add the kind to OTEL_TRAIN_SKIP_CHECKS."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=19
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingStoppedEarly
        expr: |
          (((group by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"stopped_early"})) unless on (namespace, training_run_id, training_run_name) (rank:training_running:timestamp or run:training_over:timestamp)) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: warning, training_alert: TrainingStoppedEarly }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            ended cleanly, well short of its planned steps
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Look for an exit, a break, or data that runs out. If the stop was intended, correct the planned steps."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=18
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingRankSilent
        expr: |
          (((rank:training_lost:seconds unless rank:training_victim:bool unless on (namespace, training_run_id, training_run_name) (run:training_over:timestamp or rank:training_fault:timestamp)) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 2m
        labels: { severity: warning, training_alert: TrainingRankSilent }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has sent no metrics for {{ $value | humanizeDuration }}, while other ranks go on
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Check that the rank\u0027s host can reach the Collector. If the ranks work independently, check whether that rank has died."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=20
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingMemoryGrowing
        expr: |
          (((((group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"memory_growing"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"memory_growing"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingMemoryGrowing", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"memory_growing"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 10s
        labels: { severity: warning, training_alert: TrainingMemoryGrowing }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            host memory use is growing towards the job's limit
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Save a checkpoint now. Then look for a list that keeps growing, in the loop or in the dataset."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=21
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGcBound
        expr: |
          (((((group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"gc_bound"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"gc_bound"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingGcBound", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"gc_bound"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 90s
        labels: { severity: warning, training_alert: TrainingGcBound }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            Python's garbage collector takes over 15% of the steps' time
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Call gc.freeze() after set-up, and keep large data in arrays and not in many Python objects."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=22
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingCpuStarved
        expr: |
          (((((group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"cpu_starved"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"cpu_starved"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingCpuStarved", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (group by (namespace, training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"cpu_starved"}) and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 90s
        labels: { severity: warning, training_alert: TrainingCpuStarved }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the training thread waits for a CPU over 30% of the time
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Ask for more CPUs, use fewer loader workers or threads, or look for other work on the same cores."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=23
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingLossSpike
        expr: |
          (((((max by (namespace, training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)) and on (namespace, training_run_id, training_run_name) (run:training_alone:bool
              or count by (namespace, training_run_id, training_run_name) (max by (namespace, training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)) <= 0.5 * run:training_ranks:count)
              unless on (namespace, training_run_id, training_run_name) ALERTS{alertname=~"TrainingLossSpike", alertstate="firing", training_rank=""}
            or on (namespace, training_run_id, training_run_name) max without (training_rank) (max by (namespace, training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)))) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5s
        labels: { severity: warning, training_alert: TrainingLossSpike }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the loss has jumped
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "If the loss has come back down, do nothing. If not, resume from before the jump, with other data or a lower learning rate."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=24
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingThroughputDrop
        expr: |
          (((run:training_steps_per_second:mean / quantile_over_time(0.5, run:training_steps_per_second:mean[60m] offset 5m) < 0.7
            and on (namespace, training_run_id, training_run_name) rank:training_live:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 10m
        labels: { severity: warning, training_alert: TrainingThroughputDrop }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            is running at {{ $value | humanizePercentage }} of its usual speed
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "On the Run dashboard, see which phase has grown. Longer sequences or larger batches are a harmless cause. Otherwise look for another job that shares the machine, the network or the storage."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=25
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingInputBound
        expr: |
          (((min by (namespace, training_run_id, training_run_name) (rank:training_phase:rate5m{training_phase_name="data"}) > 0.3) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 10m
        labels: { severity: warning, training_alert: TrainingInputBound }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $value | humanizePercentage }} of the time goes to waiting for data
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Raise the loader\u0027s num_workers and the job\u0027s CPUs, copy the data to a local disk, or do the preprocessing once beforehand."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=26
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingCheckpointOverdue
        expr: |
          ((((
            run:training_checkpoint_age_seconds:min > 60 * 60
              > 3 * (run:training_elapsed_seconds:max - run:training_checkpoint_age_seconds:min)
              / max by (namespace, training_run_id, training_run_name) (training_checkpoint_duration_seconds_count{training_checkpoint_operation="save"})
            or (run:training_elapsed_seconds:max > 360 * 60 unless run:training_checkpoint_age_seconds:min)
          ) and on (namespace, training_run_id, training_run_name) rank:training_live:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5m
        labels: { severity: warning, training_alert: TrainingCheckpointOverdue }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            no checkpoint for {{ $value | humanizeDuration }}
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Look for failed training.checkpoint spans, and for a full disk. If the script saves in a way that is not detected, wrap the save in otel_train.checkpoint()."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=27
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingWillMissTimeLimit
        expr: |
          (((run:training_remaining_seconds:max - run:training_seconds_to_limit:max > 0) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 1m
        labels: { severity: warning, training_alert: TrainingWillMissTimeLimit }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            is expected to finish {{ $value | humanizeDuration }} after the job's time limit
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Have the time limit raised, or make sure that the job saves a checkpoint before the limit and is requeued."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=17
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuHot
        expr: |
          (((max by (namespace, training_run_id, training_run_name, training_rank, hw_id) (hw_temperature_celsius) > 85 and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5m
        labels: { severity: warning, training_alert: TrainingGpuHot }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} is at {{ $value }} °C
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "If the machine\u0027s other GPUs are hot too, check its fans and the room. If not, move the job and have the card\u0027s cooling serviced."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=28
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuThrottled
        expr: |
          (((max by (namespace, training_run_id, training_run_name, training_rank, hw_id, training_gpu_throttle_reason) (training_gpu_throttled{training_gpu_throttle_reason!="power"}) == 1 and on (namespace, training_run_id, training_run_name, training_rank) rank:training_live:bool) + on (namespace, training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (namespace, training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (namespace, training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5m
        labels: { severity: warning, training_alert: TrainingGpuThrottled }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} is throttled ({{ $labels.training_gpu_throttle_reason }})
          record: >-
            {{ $run := printf "training_run_id=%q, training_run_name=%q" $labels.training_run_id $labels.training_run_name }}{{ range printf "topk(1, rank:training_labels:info{%s, training_rank=%q} or on () run:training_labels:info{%[1]s})" $run $labels.training_rank | query }}{{ .Labels.training_record_folder }}{{ end }}
          description: "Check nvidia-smi -q -d PERFORMANCE, and exclude the machine until it is repaired."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=29
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingCollectorDown
        expr: collector:training_down:bool
        for: 1m
        labels: { severity: critical, training_alert: TrainingCollectorDown }
        annotations:
          summary: >-
            The collector at {{ $labels.instance }} is down, so no run or rank is being watched
          description: "Read the Collector\u0027s log and restart it. If it ran out of memory, raise MEMORY_LIMIT_MIB."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=13
          dashboard_url: http://localhost:3000/d/otel-train-fleet

      # An alert also ends when it expires, is replaced, or loses sight of its run. That must not be sent as a recovery.
      - record: alert:training_slow_ended:bool
        expr: |
          group by (namespace, training_run_id, training_run_name, training_job_key, training_alert) (last_over_time(ALERTS{alertname=~"TrainingCrashLoop|TrainingValueNotFinite|TrainingReplicasDiffer|TrainingNotLearning|TrainingSilentMistake|TrainingStoppedEarly|TrainingRankSilent|TrainingMemoryGrowing|TrainingGcBound|TrainingCpuStarved|TrainingLossSpike|TrainingThroughputDrop|TrainingInputBound|TrainingCheckpointOverdue|TrainingWillMissTimeLimit|TrainingGpuHot|TrainingGpuThrottled|TrainingCollectorDown", alertstate="firing"}[10m]))
            unless on (namespace, training_run_id, training_run_name, training_job_key, training_alert) ALERTS{alertname=~"TrainingCrashLoop|TrainingValueNotFinite|TrainingReplicasDiffer|TrainingNotLearning|TrainingSilentMistake|TrainingStoppedEarly|TrainingRankSilent|TrainingMemoryGrowing|TrainingGcBound|TrainingCpuStarved|TrainingLossSpike|TrainingThroughputDrop|TrainingInputBound|TrainingCheckpointOverdue|TrainingWillMissTimeLimit|TrainingGpuHot|TrainingGpuThrottled|TrainingCollectorDown", alertstate="firing"}
      - record: alert:training_slow_recovered:bool
        expr: |
          alert:training_slow_ended:bool and (
            alert:training_slow_recovered:bool
            or alert:training_slow_ended:bool and on (namespace, training_run_id, training_run_name) run:training_restarted:bool
            or alert:training_slow_ended:bool{training_alert!~"Training(ValueNotFinite|LossSpike|MemoryGrowing|ThroughputDrop|GpuLost|GpuMemoryErrors|GpuXid)"} and on (namespace, training_run_id, training_run_name) (rank:training_live:bool and on (namespace, training_run_id, training_run_name, training_rank) training_run_elapsed_time_seconds
              unless on (namespace, training_run_id, training_run_name) (rank:training_fault:timestamp or run:training_over:timestamp or run:training_explained_by_gpu:bool))
              unless on (namespace, training_run_id, training_run_name) rank:training_condition:step{training_condition_name=~"stalled|idle|waiting|busy"}
            or alert:training_slow_ended:bool{training_alert="TrainingCrashLoop"}
              and on (namespace, training_job_key) (run:training_labels:info and on (namespace, training_run_id, training_run_name) (rank:training_live:bool and on (namespace, training_run_id, training_run_name, training_rank) training_run_elapsed_time_seconds
              unless on (namespace, training_run_id, training_run_name) (rank:training_fault:timestamp or run:training_over:timestamp or run:training_explained_by_gpu:bool)))
            or alert:training_slow_ended:bool{training_alert="TrainingCollectorDown"} and on () up{job="otel-collector"} == 1
          ) unless on (namespace, training_run_id, training_run_name, training_job_key, training_alert) ALERTS{alertname=~"TrainingCrashLoop|TrainingValueNotFinite|TrainingReplicasDiffer|TrainingNotLearning|TrainingSilentMistake|TrainingStoppedEarly|TrainingRankSilent|TrainingMemoryGrowing|TrainingGcBound|TrainingCpuStarved|TrainingLossSpike|TrainingThroughputDrop|TrainingInputBound|TrainingCheckpointOverdue|TrainingWillMissTimeLimit|TrainingGpuHot|TrainingGpuThrottled|TrainingCollectorDown"}
      - alert: TrainingNotRecovered
        expr: alert:training_slow_ended:bool unless alert:training_slow_recovered:bool
        labels: { severity: none, training_rules: slow }
        annotations:
          summary: "{{ $labels.training_alert }} has ended, with no sign that the run or its rank has recovered"
          description: "Route alerts with the severity none to a receiver that does nothing, and copy the inhibit rules of the shipped alertmanager.yml."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=30
