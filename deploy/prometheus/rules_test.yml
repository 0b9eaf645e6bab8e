# Run with: promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: efficiency is a ratio of sums, and absent where no run has ended
    interval: 1m
    input_series:
      - {series: 'condormeter_run_cpu_seconds_total{pool="p",owner="alice",outcome="completed"}', values: 0+90x60}
      - {series: 'condormeter_run_cpu_seconds_total{pool="p",owner="alice",outcome="evicted"}', values: 0+10x60}
      - {series: 'condormeter_run_measured_core_seconds_total{pool="p",owner="alice",outcome="completed"}', values: 0+100x60}
      - {series: 'condormeter_run_measured_core_seconds_total{pool="p",owner="alice",outcome="evicted"}', values: 0+300x60}
      - {series: 'condormeter_run_cpu_seconds_total{pool="p",owner="bob",outcome="completed"}', values: 7x60}
      - {series: 'condormeter_run_measured_core_seconds_total{pool="p",owner="bob",outcome="completed"}', values: 9x60}
    promql_expr_test:
      - expr: round(owner:condormeter_cpu_efficiency:ratio_rate1h, 0.01)
        eval_time: 1h
        exp_samples: [{labels: '{pool="p",owner="alice"}', value: 0.25}]

  - name: each of the daemon's alerts is repeated, unless it is silenced
    interval: 1m
    input_series:
      - {series: 'condormeter_alerts{instance="i",rule="low_efficiency",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="stalled",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="overuse",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="idle_gpus",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="excess_memory",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="holds",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="unmatchable",owner="alice",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="stalled",owner="bob",silenced="true"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="black_hole",silenced="false"}', values: 2x10}
      - {series: 'condormeter_alerts{instance="i",rule="overloaded_schedd",schedd="ap",silenced="false"}', values: 1x10}
      - {series: 'condormeter_alerts{instance="i",rule="stopped_negotiator",silenced="false"}', values: 1x10}
    alert_rule_test:
      - {alertname: CondormeterLowEfficiency, eval_time: 4m, exp_alerts: []}
      - alertname: CondormeterLowEfficiency
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: Jobs of alice leave their cores idle; run condormeter alerts list}
      - alertname: CondormeterStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: Jobs of alice use no CPU; run condormeter alerts list}
      - alertname: CondormeterOveruse
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: Jobs of alice use more cores than they have; run condormeter alerts list}
      - alertname: CondormeterIdleGpus
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: Jobs of alice leave their GPUs idle; run condormeter alerts list}
      - alertname: CondormeterExcessMemory
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: Jobs of alice use little of their memory; run condormeter alerts list}
      - alertname: CondormeterLosses
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: A batch of alice loses many runs; run condormeter alerts list}
      - alertname: CondormeterUnmatchable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, owner: alice}
            exp_annotations: {summary: Jobs of alice fit no machine; run condormeter alerts list}
      - alertname: CondormeterBadHost
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i}
            exp_annotations: {summary: "A host is a black hole, or slow; run condormeter alerts list"}
      - alertname: CondormeterOverloadedSchedd
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i, schedd: ap}
            exp_annotations: {summary: A schedd is overloaded; run condormeter alerts list}
      - alertname: CondormeterStoppedNegotiator
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: i}
            exp_annotations: {summary: The negotiator has stopped; run condormeter alerts list}

  - name: a schedd that is down, and not one that misses a poll
    interval: 1m
    input_series:
      - {series: 'condormeter_schedd_up{schedd="down"}', values: 1 0x30}
      - {series: 'condormeter_schedd_up{schedd="busy"}', values: 1x12 0 0 1x15}
      - {series: 'condormeter_schedd_open_gaps{schedd="down"}', values: 0x30}
      - {series: 'condormeter_schedd_open_gaps{schedd="busy"}', values: 1x30}
    alert_rule_test:
      - alertname: CondormeterNotPolled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, schedd: down}
            exp_annotations: {summary: down does not answer; run condormeter check}
      - alertname: CondormeterGap
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, schedd: busy}
            exp_annotations: {summary: busy forgot jobs before they were read; run condormeter check}

  - name: a daemon that cannot be scraped, and one that no longer polls
    interval: 1m
    input_series:
      - {series: 'up{job="condormeter",instance="dead"}', values: 0x60}
      - {series: 'up{job="condormeter",instance="hung"}', values: 1x60}
      - {series: 'up{job="condormeter",instance="well"}', values: 1x60}
      - {series: 'condormeter_schedd_polls_total{instance="hung",schedd="a"}', values: 5x60}
      - {series: 'condormeter_schedd_polls_total{instance="well",schedd="b"}', values: 0+1x60}
    alert_rule_test:
      - alertname: CondormeterSilent
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: condormeter, instance: dead}
            exp_annotations: {summary: condormeter has stopped polling or reporting; see systemctl status condormeter}
          - exp_labels: {severity: warning, instance: hung}
            exp_annotations: {summary: condormeter has stopped polling or reporting; see systemctl status condormeter}
