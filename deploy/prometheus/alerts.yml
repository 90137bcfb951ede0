groups:
  - name: tunefarm
    rules:
      - alert: TrackerDown
        expr: up{job="tunefarm-tracker"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The tracker does not answer. Its jobs go on when it is back."}

      - alert: NoTrackerServes
        expr: up{job="tunefarm-tracker"} == 1 unless on () tunefarm_store_up
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A tracker stands by, and none serves. Check that it reaches PostgreSQL."}

      - alert: StoreFailing
        expr: tunefarm_store_up == 0 or increase(tunefarm_store_failures_total[5m]) > 20
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The store is away or full, and jobs are waiting for it."}

      - alert: DeviceQuarantined
        expr: tunefarm_devices{state="quarantined"} > 0
        labels: {severity: warning}
        annotations: {summary: "A {{ $labels.family }} device is quarantined. `tunefarm devices` says why."}

      - alert: JobsHaveNoDevice
        expr: tunefarm_jobs{state="waiting"} > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Jobs wait for a device. `tunefarm jobs` says for which."}

      - alert: LeasesAreLost
        expr: sum by (family) (increase(tunefarm_leases_ended_total{end="lost"}[15m])) > 5
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.family }} agents die or fall silent while they hold work."}

      - alert: MostTrialsFail
        expr: >-
          sum by (family) (increase(tunefarm_trials_total{outcome!="ok"}[30m]))
          > 20 + 0.5 * sum by (family) (increase(tunefarm_trials_total[30m]))
        labels: {severity: warning}
        annotations: {summary: "Most {{ $labels.family }} trials fail. `tunefarm trials JOB` says how."}

      - alert: QueriesAreSlow
        expr: histogram_quantile(0.5, sum by (le) (rate(tunefarm_rpc_seconds_bucket{method="Query"}[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Half of all queries take over a second."}

      - alert: GpuIsHot
        expr: tunefarm_agent_gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.device }} is at {{ $value }} °C, where it slows down."}
