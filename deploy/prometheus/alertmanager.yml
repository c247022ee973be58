route:
  receiver: team
  # One message for a run, however many of its ranks have the trouble.
  group_by: [alertname, training_run_name, training_run_id, training_job_key]
  group_wait: 5s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    - matchers: [severity = none]
      receiver: nobody
    # These stay for 12 hours once the run is over, and are sent once.
    - matchers: ['alertname =~ "Training(Failed|Lost|TimedOut|Stalled|Desynchronized|LossNotFinite|Gpu(Lost|MemoryErrors|Xid))"']
      repeat_interval: 24h
      # The first that matches takes the alert. What none takes is critical, and goes to `team`.
      routes: &who-gets-what
        # - { receiver: vision, matchers: [severity = critical, training_owner = vision] }
        - { receiver: warnings, matchers: [severity = warning] }
    - routes: *who-gets-what

inhibit_rules:
  # The end of an alert is sent only if the run has recovered.
  - source_matchers: [alertname = TrainingNotRecovered]
    target_matchers: [severity != none]
    equal: [training_alert, training_run_name, training_run_id, training_job_key]
  # A cause inhibits its effects. No warning inhibits a critical alert.
  - source_matchers: [alertname = TrainingCrashLoop]
    target_matchers: ['alertname =~ "Training(Failed|Lost|Stalled|Desynchronized)"']
    equal: [training_job_key]
  - source_matchers: [alertname = TrainingGpuLost]
    target_matchers: ['alertname =~ "TrainingGpu(MemoryErrors|Xid)"']
    equal: [hw_id]
  - source_matchers: [alertname = TrainingGpuMemoryErrors]
    target_matchers: [alertname = TrainingGpuXid]
    equal: [hw_id]
  - source_matchers: [alertname = TrainingLossNotFinite]
    target_matchers: ['alertname =~ "Training(ValueNotFinite|LossSpike|NotLearning|ReplicasDiffer)"']
    equal: [training_run_id]
  - source_matchers: ['alertname =~ "Training(LossNotFinite|NotLearning)"']
    target_matchers: [alertname = TrainingSilentMistake, training_mistake_kind = not_learning]
    equal: [training_run_id]
  - source_matchers: [alertname = TrainingLossNotFinite]
    target_matchers: [alertname = TrainingFailed, error_type = NonFiniteError]
    equal: [training_run_id]
  - source_matchers: ['alertname =~ "Training(Stalled|Desynchronized|Failed|Lost)"']
    target_matchers: [severity = warning, 'alertname !~ "TrainingGpu.*"']
    equal: [training_run_id]
  - source_matchers: ['alertname =~ "TrainingGpu(Lost|MemoryErrors|Xid)"']
    target_matchers: [alertname = TrainingIdle]
    equal: [training_run_id]
  - source_matchers: ['alertname =~ "TrainingGpuThrottled"']
    target_matchers: ['alertname =~ "Training(Straggler|GpuHot)"']
    equal: [training_run_id, training_rank]
  - source_matchers: ['alertname =~ "Training(Straggler|InputBound|GcBound|CpuStarved|GpuThrottled)"']
    target_matchers: [alertname = TrainingThroughputDrop]
    equal: [training_run_id]

# As these stand, alerts show only in Alertmanager's own page. Add any of its kinds of receiver.
receivers:
  - name: team # critical alerts, which should wake someone
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/pages
    #     send_resolved: true
  - name: warnings # these can wait for the morning
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/warnings
    #     send_resolved: true
  # - { name: vision, webhook_configs: [{ url: "http://127.0.0.1:5001/vision", send_resolved: true }] }
  - name: nobody
