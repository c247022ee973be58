route:
  receiver: team
  # One message for a run, however many of its ranks have the trouble.
  group_by: [alertname, training_run_name, training_run_id]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h

inhibit_rules:
  - source_matchers: [alertname = TrainingCollectorDown]
    target_matchers: [alertname = TrainingLost]
  - source_matchers: ['alertname =~ "TrainingStalled|TrainingStraggler|TrainingInputBound"']
    target_matchers: [alertname = TrainingThroughputDrop]
    equal: [training_run_id]

receivers:
  # As it stands, alerts show only in Alertmanager's own page. Add any of its receivers here.
  - name: team
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/
