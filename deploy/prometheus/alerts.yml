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
            and on (training_run_id, training_run_name) run:training_labels:info{training_job_restarts_left=~"[1-9].*"}
            unless on (training_run_id, training_run_name) rank:training_fault:timestamp{training_fault=~"stalled|desynchronized"}
      # A NaN spreads with the gradients, so the ranks that had it first are named. Not in a pipeline, where only the
      # last stage has a loss. An alert that explains why a run is over stays for as long as that one does.
      - record: rank:training_first_nonfinite:step
        expr: |
          (max by (training_run_id, training_run_name, training_rank) (training_first_nonfinite_step) or 0 * max by (training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0))
            and max by (training_run_id, training_run_name, training_rank) (training_nonfinite_steps_total > 0
            unless training_nonfinite_steps_total == training_nonfinite_steps_total offset 10m)
      - record: rank:training_diverged:step
        expr: |
          (
            rank:training_first_nonfinite:step == on (training_run_id, training_run_name) group_left () min by (training_run_id, training_run_name) (rank:training_first_nonfinite:step)
          ) and on (training_run_id, training_run_name) (run:training_alone:bool or count by (training_run_id, training_run_name) (rank:training_first_nonfinite:step
              == on (training_run_id, training_run_name) group_left () min by (training_run_id, training_run_name) (rank:training_first_nonfinite:step)) < run:training_ranks:count
            unless on (training_run_id, training_run_name) rank:training_labels:info{training_role_pipeline!=""})
          or on (training_run_id, training_run_name) min by (training_run_id, training_run_name) (rank:training_first_nonfinite:step)
          or on (training_run_id, training_run_name) (rank:training_diverged:step and on (training_run_id, training_run_name) (run:training_over:timestamp unless run:training_restarted:bool))
      - record: rank:training_gpu_fault:bool
        expr: |
          ((label_replace(group by (training_run_id, training_run_name, training_rank, hw_id) (hw_status{hw_state="failed"} == 1), "training_fault", "gpu_lost", "", "")
            or label_replace(group by (training_run_id, training_run_name, training_rank, hw_id) (hw_errors_total{error_type="uncorrected"} > 0), "training_fault", "gpu_memory", "", "")
            or label_replace(group by (training_run_id, training_run_name, training_rank, hw_id, training_gpu_xid)
              (training_gpu_xid_errors_total{training_gpu_xid!~"13|31|43|45|68|109"} > 0), "training_fault", "gpu_xid", "", "")) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0))
          or (rank:training_gpu_fault:bool and on (training_run_id, training_run_name) run:training_over:timestamp)

      - alert: TrainingLossNotFinite
        expr: |
          (((rank:training_diverged:step) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5s
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the loss was NaN or infinite{{ if $value }} at step {{ $value | printf "%.0f" }}{{ end }}
          description: "Stop the job, before later checkpoints overwrite good ones. If a rank is named, look at its batch and its GPU. Otherwise lower the learning rate, clip gradients or stop using fp16."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=1
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingStalled
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"stalled"}) unless on (training_run_id, training_run_name) run:training_excused:bool)
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has stopped making progress{{ with $labels.training_phase_name }} in phase {{ . }}{{ end }}
          description: "Run otel-train report to see the line that hangs. In phase data, check the storage and the loader\u0027s workers. If no rank is named, check the network. Then restart from the last checkpoint."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=3
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingDesynchronized
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"desynchronized"}) unless on (training_run_id, training_run_name) run:training_excused:bool)
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            out of step with the other ranks
          description: "End the job. Give every rank the same number of batches, and look for a collective that only some ranks call."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=4
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingFailed
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"failed"}) unless on (training_run_id, training_run_name) run:training_excused:bool)
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            failed{{ with $labels.error_type }} with {{ . }}{{ end }}{{ with $labels.training_phase_name }} in phase {{ . }}{{ end }}. This alert ends when the job restarts, or after 12 hours even if nobody has fixed it
          description: "Read the traceback on the named rank\u0027s stderr, or run otel-train report, which also names the checkpoint to resume from."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=5
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingLost
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"killed|lost"}) unless on (training_run_id, training_run_name) run:training_excused:bool)
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ if eq $labels.training_fault "killed" }}was killed or has crashed, and the other ranks ended after it{{ else }}has stopped sending metrics, and reported no end{{ end }}. This alert ends when the job restarts, or after 12 hours even if nobody has fixed it
          description: "Ask the scheduler how the job ended, and look in dmesg on the named host for the out-of-memory killer. After a crash, otel-train report shows the Python stack."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=6
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingTimedOut
        expr: |
          (sgn(rank:training_fault:timestamp{training_fault=~"timed_out"}) unless on (training_run_id, training_run_name) run:training_excused:bool)
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the job's time limit ended it. This alert ends when the job restarts, or after 12 hours even if nobody has fixed it
          description: "Submit the job again from its last checkpoint, with a longer limit if you can."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=15
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuLost
        expr: |
          (rank:training_gpu_fault:bool{training_fault="gpu_lost"})
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} has fallen off the bus
          description: "Drain the machine, which needs a reset, and resume the job elsewhere."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=10
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuMemoryErrors
        expr: |
          (rank:training_gpu_fault:bool{training_fault="gpu_memory"})
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} has uncorrected memory errors
          description: "Drain the machine, check nvidia-smi -q -d ECC,ROW_REMAPPER, and resume elsewhere from a checkpoint that is older than the error."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=11
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuXid
        expr: |
          (rank:training_gpu_fault:bool{training_fault="gpu_xid"})
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} has had Xid {{ $labels.training_gpu_xid }}
          description: "Look the number up in NVIDIA\u0027s Xid catalogue, and read dmesg on that host. Most Xids call for a reset of the GPU."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=12
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingStraggler
        expr: |
          (((rank:training_straggler:ratio) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 40s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            is slower than the other ranks in phase {{ $labels.training_phase_name }}, by {{ $value | humanizePercentage }} of a step
          description: "In phase data, compare that host\u0027s storage and free CPUs, and the length of its samples. In phase other, look for work that only this rank does, such as logging. Otherwise compare its GPU\u0027s clock and temperature, and look for another process on that GPU."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=14
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

  - name: training-alerts
    interval: 10s
    rules:
      - alert: TrainingCrashLoop
        expr: |
          (job:training_failures:count >= 3)
            + on (training_job_key) group_left (training_run_name, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name)
            topk by (training_job_key) (1, run:training_labels:info)
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }}{{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has failed {{ $value }} times in 60 minutes
          description: "Stop the restarts, and look at the job\u0027s runs on the Fleet dashboard. If the same host is at fault each time, exclude that host. Otherwise read the latest traceback."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=7
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingValueNotFinite
        expr: |
          (((((max by (training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (max by (training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (max by (training_run_id, training_run_name, training_rank, training_scalar_name) (training_nonfinite_values_total > 0
            unless training_nonfinite_values_total == training_nonfinite_values_total offset 10m)))) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5s
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.training_scalar_name }} was NaN or infinite
          description: "For a gradient norm, stop the job and lower the learning rate. For a metric, look for an empty evaluation set or a division by zero."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=2
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingReplicasDiffer
        expr: |
          (((group by (training_run_id, training_run_name) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"unsynchronized"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool)
            or on (training_run_id, training_run_name) ((rank:training_replica_differs:bool) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (rank:training_replica_differs:bool) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (rank:training_replica_differs:bool))) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the replicas do not hold the same weights
          description: "Stop the job, since each rank is training a model of its own. Call the DDP wrapper and not its .module, leave no_sync() before each update, and give every rank the same optimizer settings."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=8
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingNotLearning
        expr: |
          (((((group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"not_learning"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"not_learning"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"not_learning"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool)) unless on (training_run_id, training_run_name, training_rank) rank:training_labels:info{training_role_pipeline!=""}) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 90s
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            most optimizer updates leave the weights unchanged
          description: "Stop the job. otel-train report says whether the cause is the gradient scaler, the learning rate or missing gradients."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=9
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingStoppedEarly
        expr: |
          (((group by (training_run_id, training_run_name) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"stopped_early"})) unless on (training_run_id, training_run_name) (rank:training_running:timestamp or run:training_over:timestamp)) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            ended cleanly, well short of its planned steps
          description: "Look for an exit, a break, or data that runs out. If the stop was intended, correct the planned steps."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=17
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingRankSilent
        expr: |
          (((rank:training_lost:seconds unless on (training_run_id, training_run_name) (run:training_over:timestamp or rank:training_fault:timestamp)) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            has sent no metrics for {{ $value | humanizeDuration }}, while other ranks go on
          description: "Check that the rank\u0027s host can reach the Collector. If the ranks work independently, check whether that rank has died."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=18
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingMemoryGrowing
        expr: |
          (((((group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"memory_growing"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"memory_growing"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"memory_growing"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool))) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 10s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            host memory use is growing towards the job's limit
          description: "Save a checkpoint now. Then look for a list that keeps growing, in the loop or in the dataset."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=19
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGcBound
        expr: |
          (((((group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"gc_bound"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"gc_bound"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"gc_bound"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool))) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 90s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            Python's garbage collector takes over 15% of the steps' time
          description: "Call gc.freeze() after set-up, and keep large data in arrays and not in many Python objects."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=20
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingCpuStarved
        expr: |
          (((((group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"cpu_starved"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"cpu_starved"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (group by (training_run_id, training_run_name, training_rank) (rank:training_condition:step{training_condition_name=~"cpu_starved"}) and on (training_run_id, training_run_name, training_rank) rank:training_live:bool))) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 90s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the training thread waits for a CPU over 30% of the time
          description: "Ask for more CPUs, use fewer loader workers or threads, or look for other work on the same cores."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=21
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingLossSpike
        expr: |
          (((((max by (training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)) and on (training_run_id, training_run_name) (run:training_alone:bool
              or count by (training_run_id, training_run_name) (max by (training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)) <= 0.5 * run:training_ranks:count)
            or on (training_run_id, training_run_name) max without (training_rank) (max by (training_run_id, training_run_name, training_rank) (training_loss_spikes_total > 0
            unless training_loss_spikes_total == training_loss_spikes_total offset 10m)))) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5s
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            the loss has jumped
          description: "If the loss has come back down, do nothing. If not, resume from before the jump, with other data or a lower learning rate."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=22
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingThroughputDrop
        expr: |
          (((run:training_steps_per_second:mean / quantile_over_time(0.5, run:training_steps_per_second:mean[60m] offset 5m) < 0.7
            and on (training_run_id, training_run_name) rank:training_live:bool) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            is running at {{ $value | humanizePercentage }} of its usual speed
          description: "On the Run dashboard, see which phase has grown. Longer sequences or larger batches are a harmless cause. Otherwise look for another job that shares the machine, the network or the storage."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=23
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingInputBound
        expr: |
          (((min by (training_run_id, training_run_name) (rank:training_phase:rate5m{training_phase_name="data"}) > 0.3) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $value | humanizePercentage }} of the time goes to waiting for data
          description: "Raise the loader\u0027s num_workers and the job\u0027s CPUs, copy the data to a local disk, or do the preprocessing once beforehand."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=24
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingCheckpointOverdue
        expr: |
          ((((
            run:training_checkpoint_age_seconds:min > 60 * 60
              > 3 * (run:training_elapsed_seconds:max - run:training_checkpoint_age_seconds:min)
              / max by (training_run_id, training_run_name) (training_checkpoint_duration_seconds_count{training_checkpoint_operation="save"})
            or (run:training_elapsed_seconds:max > 360 * 60 unless run:training_checkpoint_age_seconds:min)
          ) and on (training_run_id, training_run_name) rank:training_live:bool) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            no checkpoint for {{ $value | humanizeDuration }}
          description: "Look for failed training.checkpoint spans, and for a full disk. If the script saves in a way that is not detected, wrap the save in otel_train.checkpoint()."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=25
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingWillMissTimeLimit
        expr: |
          (((run:training_remaining_seconds:max - run:training_seconds_to_limit:max > 0) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            is expected to finish {{ $value | humanizeDuration }} after the job's time limit
          description: "Have the time limit raised, or make sure that the job saves a checkpoint before the limit and is requeued."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=16
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuHot
        expr: |
          (((max by (training_run_id, training_run_name, training_rank, hw_id) (hw_temperature_celsius) > 85 and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} is at {{ $value }} °C
          description: "If the machine\u0027s other GPUs are hot too, check its fans and the room. If not, move the job and have the card\u0027s cooling serviced."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=26
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingGpuThrottled
        expr: |
          (((max by (training_run_id, training_run_name, training_rank, hw_id, training_gpu_throttle_reason) (training_gpu_throttled{training_gpu_throttle_reason!="power"}) == 1 and on (training_run_id, training_run_name, training_rank) rank:training_live:bool) + on (training_run_id, training_run_name, training_rank) group_left (host_name) (rank:training_labels:info or group by (training_run_id, training_run_name) (run:training_labels:info) * 0)))
            + on (training_run_id, training_run_name) group_left (training_job_key, training_job_id, training_owner, training_team, training_job_user, training_job_account, training_job_partition, k8s_namespace_name) run:training_labels:info
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels }}Run {{ .training_run_name }} ({{ .training_run_id }}){{ with .training_owner }} of {{ . }}{{ end }},
            {{ if .training_rank }}rank {{ .training_rank }}{{ with .host_name }} on {{ . }}{{ end }}{{ else }}no single rank identified{{ end }}:{{ end }}
            {{ $labels.hw_id }} is throttled ({{ $labels.training_gpu_throttle_reason }})
          description: "Check nvidia-smi -q -d PERFORMANCE, and exclude the machine until it is repaired."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=27
          dashboard_url: >-
            http://localhost:3000/d/otel-train-{{ if $labels.training_rank }}ranks{{ else }}run{{ end }}?var-name={{ $labels.training_run_name | urlquery }}{{ with $labels.training_run_id }}&var-run={{ . | urlquery }}{{ end }}&from=now-24h&to=now

      - alert: TrainingCollectorDown
        expr: up{job="otel-collector"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            The collector at {{ $labels.instance }} is down, so no run or rank is being watched
          description: "Read the Collector\u0027s log and restart it. If it ran out of memory, raise MEMORY_LIMIT_MIB."
          runbook_url: http://localhost:3000/d/otel-train-runbook?viewPanel=13
          dashboard_url: http://localhost:3000/d/otel-train-fleet
