# Alerts on the agent's metrics. docs/alerts.md says how to load them, and what to do about each.
# The rules drop only the agent's own labels, so an alert about a node keeps those of its target.
groups:
  - name: proxyshift
    rules:
      - record: proxyshift:handover_running
        expr: max without (step) (proxyshift_handover_step) == 1

      # Below 100 syncs, the 99th percentile is only the slowest one.
      - record: proxyshift:sync_duration_seconds:p99_1h
        expr: |
          histogram_quantile(0.99, rate(proxyshift_sync_duration_seconds_bucket[1h]))
          and increase(proxyshift_sync_duration_seconds_count[1h]) >= 100
          and ignoring (ip_family) proxyshift_mode == 1

      # All syncs of a mode that the node left in the last day; else the node's own median hour.
      - record: proxyshift:sync_duration_seconds:p99_baseline
        expr: |
          max without (mode) (
            histogram_quantile(0.99, proxyshift_sync_duration_seconds_bucket)
            and proxyshift_sync_duration_seconds_count >= 100
            and ignoring (ip_family) (proxyshift_mode == 0 and max_over_time(proxyshift_mode[1d]) == 1)
          )
          or min without (mode) (
            quantile_over_time(0.5, proxyshift:sync_duration_seconds:p99_1h[1d] offset 1h)
          )

      - alert: ProxyshiftNodeOnIPVS
        expr: proxyshift_mode{mode="ipvs"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "kube-proxy on {{ $labels.instance }} still runs in ipvs mode."
          runbook: docs/alerts.md#proxyshiftnodeonipvs

      - alert: ProxyshiftModeDrift
        expr: |
          (proxyshift_configured_mode == 1 or max without (ip_family) (proxyshift_programmed_mode) == 1)
          and proxyshift_mode == 0
          and ignoring (mode) proxyshift_mode == 1
          unless ignoring (mode) proxyshift:handover_running
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mode }} mode is configured or programmed on {{ $labels.instance }}, but another runs."
          runbook: docs/alerts.md#proxyshiftmodedrift

      # Many agents report the same split, so these two make one alert for a cluster.
      - alert: ProxyshiftSplitBroken
        expr: max by (cluster, namespace, fault) (proxyshift_split_fault{fault!="images"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The split of kube-proxy's DaemonSets is broken: {{ $labels.fault }}."
          runbook: docs/alerts.md#proxyshiftsplitbroken

      - alert: ProxyshiftSplitImagesDiffer
        expr: max by (cluster, namespace) (proxyshift_split_fault{fault="images"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "kube-proxy's two DaemonSets have different images."
          runbook: docs/alerts.md#proxyshiftsplitimagesdiffer

      - alert: ProxyshiftTwoKubeProxies
        expr: proxyshift_kube_proxy_processes > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} kube-proxies run on {{ $labels.instance }}."
          runbook: docs/alerts.md#proxyshifttwokubeproxies

      # None is right where a replacement serves, so there must be a sign that the node should have one.
      - alert: ProxyshiftNoKubeProxy
        expr: |
          proxyshift_kube_proxy_processes == 0
          and (
            max_over_time(proxyshift_kube_proxy_processes[1d]) > 0
            or count without (fault) (proxyshift_split_fault)
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No kube-proxy runs on {{ $labels.instance }}."
          runbook: docs/alerts.md#proxyshiftnokubeproxy

      - alert: ProxyshiftResidueCatchesTraffic
        expr: |
          sum without (kind) (proxyshift_residue_catching_objects) > 0
          unless ignoring (mode) proxyshift:handover_running
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Packets on {{ $labels.instance }} still reach what {{ $labels.mode }} mode left behind."
          runbook: docs/alerts.md#proxyshiftresiduecatchestraffic

      # The age of the last sync says nothing: an idle nftables mode syncs once an hour.
      # A busy kube-proxy always has a change waiting, but its last sync moves.
      - alert: ProxyshiftKubeProxyNotSyncing
        expr: |
          (
            proxyshift_last_queued_timestamp_seconds
            unless proxyshift_last_sync_timestamp_seconds >= proxyshift_last_queued_timestamp_seconds
            unless (proxyshift_last_sync_timestamp_seconds and changes(proxyshift_last_sync_timestamp_seconds[3m]) > 0)
          )
          or (
            max without (mode) (proxyshift_programmed_mode) == 1
            and ignoring (ip_family) max without (mode) (proxyshift_mode) == 0
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Changes to {{ $labels.ip_family }} Services do not reach the rules of {{ $labels.instance }}."
          runbook: docs/alerts.md#proxyshiftkubeproxynotsyncing

      # A family that never had rules is not in use, unless no family has any.
      - alert: ProxyshiftKubeProxyRulesGone
        expr: |
          proxyshift_programmed_mode == 0
          and ignoring (ip_family) proxyshift_mode == 1
          and ignoring (mode) proxyshift_last_sync_timestamp_seconds
          and (
            max_over_time(proxyshift_programmed_mode[1d]) == 1
            or (proxyshift_programmed_mode unless ignoring (ip_family) proxyshift_programmed_mode == 1)
          )
          unless ignoring (mode, ip_family) proxyshift:handover_running
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.ip_family }} rules of {{ $labels.mode }} mode are gone from {{ $labels.instance }}."
          runbook: docs/alerts.md#proxyshiftkubeproxyrulesgone

      # kube-proxy's buckets double, so a smaller factor would be noise.
      - alert: ProxyshiftSyncLatencyRegressed
        expr: |
          (proxyshift:sync_duration_seconds:p99_1h > 0.1)
          > ignoring (mode) group_left () (2 * proxyshift:sync_duration_seconds:p99_baseline)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Syncs in {{ $labels.mode }} mode on {{ $labels.instance }} take over twice as long as before."
          runbook: docs/alerts.md#proxyshiftsynclatencyregressed

      - alert: ProxyshiftConntrackNearFull
        expr: proxyshift_conntrack_entries / (proxyshift_conntrack_entries_limit > 0) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The conntrack table of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          runbook: docs/alerts.md#proxyshiftconntracknearfull

      - alert: ProxyshiftConntrackDropping
        expr: |
          rate(proxyshift_conntrack_drop_total[5m]) + rate(proxyshift_conntrack_early_drop_total[5m]) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "conntrack on {{ $labels.instance }} drops packets or evicts entries."
          runbook: docs/alerts.md#proxyshiftconntrackdropping

      # Longer than the default --timeout, after which a handover turns back by itself.
      - alert: ProxyshiftHandoverStuck
        expr: proxyshift_handover_step == 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The handover on {{ $labels.instance }} has been at {{ $labels.step }} for 20 minutes."
          runbook: docs/alerts.md#proxyshifthandoverstuck

      - alert: ProxyshiftStandbyFrozen
        expr: |
          proxyshift_source_up{source="api"} == 0
          and on (instance) proxyshift_standby_age_seconds > 0
          and on (instance) (proxyshift_handover_step{step="sync"} == 1 or max by (instance) (proxyshift_mode) == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The standby on {{ $labels.instance }} has neither a kube-proxy nor the API to follow."
          runbook: docs/alerts.md#proxyshiftstandbyfrozen

      - alert: ProxyshiftStandbyTooOld
        expr: proxyshift_standby_age_seconds > 1800
        labels: {severity: critical}
        annotations:
          summary: "The standby has hidden kube-proxy on {{ $labels.instance }} for {{ $value | humanizeDuration }}."
          runbook: docs/alerts.md#proxyshiftstandbytooold

      # In a job shared with other pods, an agent is known only by what it has exported.
      - alert: ProxyshiftAgentDown
        expr: |
          up{job=~".*proxyshift.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(proxyshift_build_info[1d]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot be scraped."
          runbook: docs/alerts.md#proxyshiftagentdown
