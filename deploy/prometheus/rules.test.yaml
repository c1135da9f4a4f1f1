# promtool test rules rules.test.yaml
# Each instance is one case, named for what it shows. Those that no expectation lists are the near misses.
rule_files: [../chart/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: ProxyshiftNodeOnIPVS
    interval: 1m
    input_series:
      - series: 'proxyshift_mode{instance="stays", mode="ipvs"}'
        values: 1x70
      - series: 'proxyshift_mode{instance="moves", mode="ipvs"}'
        values: 1x58 0x11
      - series: 'proxyshift_mode{instance="moves", mode="nftables"}'
        values: 0x58 1x11
      - series: 'proxyshift_mode{instance="iptables", mode="iptables"}'
        values: 1x70
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftNodeOnIPVS", alertstate="firing"})
        eval_time: 59m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftNodeOnIPVS", alertstate="firing"})
        eval_time: 61m
        exp_samples:
          - {labels: '{instance="stays", mode="ipvs", severity="info"}', value: 1}

  - name: ProxyshiftModeDrift
    interval: 1m
    input_series:
      - series: 'proxyshift_mode{instance="configured", mode="nftables"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="configured", mode="iptables"}'
        values: 0x40
      - series: 'proxyshift_configured_mode{instance="configured", mode="iptables"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="programmed", mode="nftables"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="programmed", mode="iptables"}'
        values: 0x40
      - series: 'proxyshift_programmed_mode{instance="programmed", mode="iptables", ip_family="IPv4"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="agrees", mode="nftables"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="agrees", mode="iptables"}'
        values: 0x40
      - series: 'proxyshift_configured_mode{instance="agrees", mode="nftables"}'
        values: 1x40
      - series: 'proxyshift_programmed_mode{instance="agrees", mode="nftables", ip_family="IPv4"}'
        values: 1x40
      - series: 'proxyshift_programmed_mode{instance="agrees", mode="iptables", ip_family="IPv4"}'
        values: 0x40
      - series: 'proxyshift_mode{instance="in-handover", mode="nftables"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="in-handover", mode="iptables"}'
        values: 0x40
      - series: 'proxyshift_configured_mode{instance="in-handover", mode="iptables"}'
        values: 1x40
      - series: 'proxyshift_handover_step{instance="in-handover", step="switch"}'
        values: 1x40
      - series: 'proxyshift_mode{instance="no-proxy", mode="iptables"}'
        values: 0x40
      - series: 'proxyshift_programmed_mode{instance="no-proxy", mode="iptables", ip_family="IPv4"}'
        values: 1x40
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftModeDrift", alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftModeDrift", alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{instance="configured", mode="iptables", severity="warning"}', value: 1}
          - {labels: '{instance="programmed", mode="iptables", severity="warning"}', value: 1}

  - name: ProxyshiftSplitBroken
    interval: 1m
    input_series:
      - series: 'proxyshift_split_fault{cluster="erased", instance="a", fault="erased"}'
        values: 1x20
      - series: 'proxyshift_split_fault{cluster="erased", instance="b", fault="erased"}'
        values: 1x20
      - series: 'proxyshift_split_fault{cluster="erased", instance="a", fault="config"}'
        values: 0x20
      - series: 'proxyshift_split_fault{cluster="wrong", instance="a", fault="config"}'
        values: 1x20
      - series: 'proxyshift_split_fault{cluster="repaired", instance="a", fault="erased"}'
        values: 1x8 0x11
      - series: 'proxyshift_split_fault{cluster="only-images", instance="a", fault="images"}'
        values: 1x20
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSplitBroken", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSplitBroken", alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{cluster="erased", fault="erased", severity="warning"}', value: 1}
          - {labels: '{cluster="wrong", fault="config", severity="warning"}', value: 1}

  - name: ProxyshiftSplitImagesDiffer
    interval: 1m
    input_series:
      - series: 'proxyshift_split_fault{cluster="differ", instance="a", fault="images"}'
        values: 1x40
      - series: 'proxyshift_split_fault{cluster="differ", instance="b", fault="images"}'
        values: 1x40
      - series: 'proxyshift_split_fault{cluster="repaired", instance="a", fault="images"}'
        values: 1x28 0x11
      - series: 'proxyshift_split_fault{cluster="only-erased", instance="a", fault="erased"}'
        values: 1x40
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSplitImagesDiffer", alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSplitImagesDiffer", alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{cluster="differ", severity="warning"}', value: 1}

  - name: ProxyshiftTwoKubeProxies
    interval: 1m
    input_series:
      - series: 'proxyshift_kube_proxy_processes{instance="two"}'
        values: 2x10
      - series: 'proxyshift_kube_proxy_processes{instance="three"}'
        values: 3x10
      - series: 'proxyshift_kube_proxy_processes{instance="overlap"}'
        values: 1 2 2 1x7
      - series: 'proxyshift_kube_proxy_processes{instance="one"}'
        values: 1x10
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftTwoKubeProxies", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftTwoKubeProxies", alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{instance="two", severity="critical"}', value: 1}
          - {labels: '{instance="three", severity="critical"}', value: 1}

  - name: ProxyshiftNoKubeProxy
    interval: 1m
    input_series:
      - series: 'proxyshift_kube_proxy_processes{instance="lost"}'
        values: 1 0x20
      - series: 'proxyshift_kube_proxy_processes{instance="joined-a-split"}'
        values: 0x20
      - series: 'proxyshift_split_fault{instance="joined-a-split", fault="erased"}'
        values: 0x20
      - series: 'proxyshift_kube_proxy_processes{instance="restarted"}'
        values: 1x2 0x3 1x14
      - series: 'proxyshift_kube_proxy_processes{instance="replacement"}'
        values: 0x20
      - series: 'proxyshift_kube_proxy_processes{instance="cannot-tell"}'
        values: 1 stale
      - series: 'proxyshift_split_fault{instance="cannot-tell", fault="erased"}'
        values: 0x20
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftNoKubeProxy", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftNoKubeProxy", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{instance="lost", severity="critical"}', value: 1}
          - {labels: '{instance="joined-a-split", severity="critical"}', value: 1}

  - name: ProxyshiftResidueCatchesTraffic
    interval: 1m
    input_series:
      - series: 'proxyshift_residue_catching_objects{instance="catching", mode="ipvs", kind="address"}'
        values: 1x20
      - series: 'proxyshift_residue_catching_objects{instance="catching", mode="ipvs", kind="chain"}'
        values: 0x20
      - series: 'proxyshift_residue_objects{instance="inert", mode="ipvs", kind="chain"}'
        values: 9x20
      - series: 'proxyshift_residue_catching_objects{instance="inert", mode="ipvs", kind="chain"}'
        values: 0x20
      - series: 'proxyshift_residue_catching_objects{instance="in-handover", mode="ipvs", kind="address"}'
        values: 1x20
      - series: 'proxyshift_handover_step{instance="in-handover", step="sync"}'
        values: 1x20
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftResidueCatchesTraffic", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftResidueCatchesTraffic", alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{instance="catching", mode="ipvs", severity="warning"}', value: 1}

  - name: ProxyshiftKubeProxyNotSyncing
    interval: 1m
    input_series:
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="one-change", ip_family="IPv4"}'
        values: 0x49 3000x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="one-change", ip_family="IPv4"}'
        values: 1x70
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="many-changes", ip_family="IPv4"}'
        values: 0x49 3000+60x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="many-changes", ip_family="IPv4"}'
        values: 1x70
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="never-synced", ip_family="IPv4"}'
        values: _x50 3000x20
      - series: 'proxyshift_mode{instance="no-proxy", mode="nftables"}'
        values: 1x49 0x20
      - series: 'proxyshift_programmed_mode{instance="no-proxy", mode="nftables", ip_family="IPv4"}'
        values: 1x70
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="restarted", ip_family="IPv4"}'
        values: 0+60x49 3000x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="restarted", ip_family="IPv4"}'
        values: 0+60x49 stale
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="idle", ip_family="IPv4"}'
        values: 1x70
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="idle", ip_family="IPv4"}'
        values: 1x70
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="busy", ip_family="IPv4"}'
        values: 2+60x70
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="busy", ip_family="IPv4"}'
        values: 1+60x70
      - series: 'proxyshift_last_queued_timestamp_seconds{instance="late", ip_family="IPv4"}'
        values: 0x49 3000x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="late", ip_family="IPv4"}'
        values: 1x53 3240x16
      - series: 'proxyshift_mode{instance="never-had-one", mode="nftables"}'
        values: 0x70
      - series: 'proxyshift_programmed_mode{instance="never-had-one", mode="nftables", ip_family="IPv4"}'
        values: 0x70
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftKubeProxyNotSyncing", alertstate="firing"})
        eval_time: 54m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftKubeProxyNotSyncing", alertstate="firing"})
        eval_time: 56m
        exp_samples:
          - {labels: '{instance="one-change", ip_family="IPv4", severity="critical"}', value: 1}
          - {labels: '{instance="many-changes", ip_family="IPv4", severity="critical"}', value: 1}
          - {labels: '{instance="never-synced", ip_family="IPv4", severity="critical"}', value: 1}
          - {labels: '{instance="restarted", ip_family="IPv4", severity="critical"}', value: 1}
          - {labels: '{instance="no-proxy", ip_family="IPv4", severity="critical"}', value: 1}

  - name: ProxyshiftKubeProxyRulesGone
    interval: 1m
    input_series:
      - series: 'proxyshift_mode{instance="one-family", mode="nftables"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="one-family", mode="nftables", ip_family="IPv4"}'
        values: 1x4 0x15
      - series: 'proxyshift_programmed_mode{instance="one-family", mode="nftables", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="one-family", ip_family="IPv4"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="one-family", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_mode{instance="never-seen", mode="nftables"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="never-seen", mode="nftables", ip_family="IPv4"}'
        values: 0x20
      - series: 'proxyshift_programmed_mode{instance="never-seen", mode="nftables", ip_family="IPv6"}'
        values: 0x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="never-seen", ip_family="IPv4"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="never-seen", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_mode{instance="single-stack", mode="nftables"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="single-stack", mode="nftables", ip_family="IPv4"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="single-stack", mode="nftables", ip_family="IPv6"}'
        values: 0x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="single-stack", ip_family="IPv4"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="single-stack", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_mode{instance="rewritten", mode="nftables"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="rewritten", mode="nftables", ip_family="IPv4"}'
        values: 1x6 0x2 1x10
      - series: 'proxyshift_programmed_mode{instance="rewritten", mode="nftables", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="rewritten", ip_family="IPv4"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="rewritten", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_mode{instance="starting", mode="nftables"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="starting", mode="nftables", ip_family="IPv4"}'
        values: 0x20
      - series: 'proxyshift_programmed_mode{instance="starting", mode="nftables", ip_family="IPv6"}'
        values: 0x20
      - series: 'proxyshift_mode{instance="in-handover", mode="nftables"}'
        values: 1x20
      - series: 'proxyshift_programmed_mode{instance="in-handover", mode="nftables", ip_family="IPv4"}'
        values: 1x4 0x15
      - series: 'proxyshift_programmed_mode{instance="in-handover", mode="nftables", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="in-handover", ip_family="IPv4"}'
        values: 1x20
      - series: 'proxyshift_last_sync_timestamp_seconds{instance="in-handover", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyshift_handover_step{instance="in-handover", step="remove"}'
        values: 1x20
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftKubeProxyRulesGone", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftKubeProxyRulesGone", alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{instance="one-family", mode="nftables", ip_family="IPv4", severity="critical"}', value: 1}
          - {labels: '{instance="never-seen", mode="nftables", ip_family="IPv4", severity="critical"}', value: 1}
          - {labels: '{instance="never-seen", mode="nftables", ip_family="IPv6", severity="critical"}', value: 1}

  - name: ProxyshiftSyncLatencyRegressed
    interval: 1m
    input_series:
      - series: 'proxyshift_mode{instance="four-times", mode="iptables"}'
        values: 1x59 0x60
      - series: 'proxyshift_mode{instance="four-times", mode="nftables"}'
        values: 0x59 1x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="four-times", mode="iptables", ip_family="IPv4", le="0.064"}'
        values: 0x120
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="four-times", mode="iptables", ip_family="IPv4", le="0.128"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="four-times", mode="iptables", ip_family="IPv4", le="+Inf"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="four-times", mode="iptables", ip_family="IPv4"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="four-times", mode="nftables", ip_family="IPv4", le="0.256"}'
        values: _x60 0x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="four-times", mode="nftables", ip_family="IPv4", le="0.512"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="four-times", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="four-times", mode="nftables", ip_family="IPv4"}'
        values: _x60 0+10x60
      - series: 'proxyshift_mode{instance="under-twice", mode="iptables"}'
        values: 1x59 0x60
      - series: 'proxyshift_mode{instance="under-twice", mode="nftables"}'
        values: 0x59 1x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="under-twice", mode="iptables", ip_family="IPv4", le="0.064"}'
        values: 0x120
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="under-twice", mode="iptables", ip_family="IPv4", le="0.128"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="under-twice", mode="iptables", ip_family="IPv4", le="+Inf"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="under-twice", mode="iptables", ip_family="IPv4"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="under-twice", mode="nftables", ip_family="IPv4", le="0.128"}'
        values: _x60 0x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="under-twice", mode="nftables", ip_family="IPv4", le="0.25"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="under-twice", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="under-twice", mode="nftables", ip_family="IPv4"}'
        values: _x60 0+10x60
      - series: 'proxyshift_mode{instance="still-quick", mode="iptables"}'
        values: 1x59 0x60
      - series: 'proxyshift_mode{instance="still-quick", mode="nftables"}'
        values: 0x59 1x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="still-quick", mode="iptables", ip_family="IPv4", le="0.004"}'
        values: 0x120
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="still-quick", mode="iptables", ip_family="IPv4", le="0.008"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="still-quick", mode="iptables", ip_family="IPv4", le="+Inf"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="still-quick", mode="iptables", ip_family="IPv4"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="still-quick", mode="nftables", ip_family="IPv4", le="0.032"}'
        values: _x60 0x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="still-quick", mode="nftables", ip_family="IPv4", le="0.064"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="still-quick", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="still-quick", mode="nftables", ip_family="IPv4"}'
        values: _x60 0+10x60
      - series: 'proxyshift_mode{instance="few-after", mode="iptables"}'
        values: 1x59 0x60
      - series: 'proxyshift_mode{instance="few-after", mode="nftables"}'
        values: 0x59 1x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-after", mode="iptables", ip_family="IPv4", le="0.064"}'
        values: 0x120
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-after", mode="iptables", ip_family="IPv4", le="0.128"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-after", mode="iptables", ip_family="IPv4", le="+Inf"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="few-after", mode="iptables", ip_family="IPv4"}'
        values: 0+10x59 600x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-after", mode="nftables", ip_family="IPv4", le="0.256"}'
        values: _x60 0x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-after", mode="nftables", ip_family="IPv4", le="0.512"}'
        values: _x60 0+1x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-after", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: _x60 0+1x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="few-after", mode="nftables", ip_family="IPv4"}'
        values: _x60 0+1x60
      - series: 'proxyshift_mode{instance="few-before", mode="iptables"}'
        values: 1x59 0x60
      - series: 'proxyshift_mode{instance="few-before", mode="nftables"}'
        values: 0x59 1x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-before", mode="iptables", ip_family="IPv4", le="0.064"}'
        values: 0x120
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-before", mode="iptables", ip_family="IPv4", le="0.128"}'
        values: 0+1x59 60x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-before", mode="iptables", ip_family="IPv4", le="+Inf"}'
        values: 0+1x59 60x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="few-before", mode="iptables", ip_family="IPv4"}'
        values: 0+1x59 60x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-before", mode="nftables", ip_family="IPv4", le="0.256"}'
        values: _x60 0x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-before", mode="nftables", ip_family="IPv4", le="0.512"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="few-before", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: _x60 0+10x60
      - series: 'proxyshift_sync_duration_seconds_count{instance="few-before", mode="nftables", ip_family="IPv4"}'
        values: _x60 0+10x60
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSyncLatencyRegressed", alertstate="firing"})
        eval_time: 80m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSyncLatencyRegressed", alertstate="firing"})
        eval_time: 110m
        exp_samples:
          - {labels: '{instance="four-times", mode="nftables", ip_family="IPv4", severity="warning"}', value: 1}

  - name: ProxyshiftSyncLatencyRegressed
    interval: 1m
    input_series:
      - series: 'proxyshift_mode{instance="slower-than-it-was", mode="nftables"}'
        values: 1x240
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="slower-than-it-was", mode="nftables", ip_family="IPv4", le="0.128"}'
        values: 0+10x179 1790x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="slower-than-it-was", mode="nftables", ip_family="IPv4", le="0.256"}'
        values: 0+10x179 1790x60
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="slower-than-it-was", mode="nftables", ip_family="IPv4", le="0.512"}'
        values: 0+10x240
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="slower-than-it-was", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: 0+10x240
      - series: 'proxyshift_sync_duration_seconds_count{instance="slower-than-it-was", mode="nftables", ip_family="IPv4"}'
        values: 0+10x240
      - series: 'proxyshift_mode{instance="always-slow", mode="nftables"}'
        values: 1x240
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="always-slow", mode="nftables", ip_family="IPv4", le="0.128"}'
        values: 0x240
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="always-slow", mode="nftables", ip_family="IPv4", le="0.256"}'
        values: 0x240
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="always-slow", mode="nftables", ip_family="IPv4", le="0.512"}'
        values: 0+10x240
      - series: 'proxyshift_sync_duration_seconds_bucket{instance="always-slow", mode="nftables", ip_family="IPv4", le="+Inf"}'
        values: 0+10x240
      - series: 'proxyshift_sync_duration_seconds_count{instance="always-slow", mode="nftables", ip_family="IPv4"}'
        values: 0+10x240
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSyncLatencyRegressed", alertstate="firing"})
        eval_time: 179m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftSyncLatencyRegressed", alertstate="firing"})
        eval_time: 220m
        exp_samples:
          - {labels: '{instance="slower-than-it-was", mode="nftables", ip_family="IPv4", severity="warning"}', value: 1}

  - name: ProxyshiftConntrackNearFull
    interval: 1m
    input_series:
      - series: 'proxyshift_conntrack_entries{instance="over"}'
        values: 851x10
      - series: 'proxyshift_conntrack_entries_limit{instance="over"}'
        values: 1000x10
      - series: 'proxyshift_conntrack_entries{instance="at"}'
        values: 850x10
      - series: 'proxyshift_conntrack_entries_limit{instance="at"}'
        values: 1000x10
      - series: 'proxyshift_conntrack_entries{instance="burst"}'
        values: 990x3 100x6
      - series: 'proxyshift_conntrack_entries_limit{instance="burst"}'
        values: 1000x10
      - series: 'proxyshift_conntrack_entries{instance="no-limit"}'
        values: 5x10
      - series: 'proxyshift_conntrack_entries_limit{instance="no-limit"}'
        values: 0x10
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftConntrackNearFull", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftConntrackNearFull", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{instance="over", severity="warning"}', value: 1}

  - name: ProxyshiftConntrackDropping
    interval: 1m
    input_series:
      - series: 'proxyshift_conntrack_drop_total{instance="drops"}'
        values: 0+10x20
      - series: 'proxyshift_conntrack_early_drop_total{instance="drops"}'
        values: 0x20
      - series: 'proxyshift_conntrack_drop_total{instance="evicts"}'
        values: 0x20
      - series: 'proxyshift_conntrack_early_drop_total{instance="evicts"}'
        values: 0+10x20
      - series: 'proxyshift_conntrack_drop_total{instance="trickle"}'
        values: 0+5x20
      - series: 'proxyshift_conntrack_early_drop_total{instance="trickle"}'
        values: 0x20
      - series: 'proxyshift_conntrack_drop_total{instance="long-ago"}'
        values: 9000x20
      - series: 'proxyshift_conntrack_early_drop_total{instance="long-ago"}'
        values: 9000x20
      - series: 'proxyshift_conntrack_drop_total{instance="one-burst"}'
        values: 0x9 9000x10
      - series: 'proxyshift_conntrack_early_drop_total{instance="one-burst"}'
        values: 0x20
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftConntrackDropping", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftConntrackDropping", alertstate="firing"})
        eval_time: 13m
        exp_samples:
          - {labels: '{instance="drops", severity="critical"}', value: 1}
          - {labels: '{instance="evicts", severity="critical"}', value: 1}
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftConntrackDropping", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="drops", severity="critical"}', value: 1}
          - {labels: '{instance="evicts", severity="critical"}', value: 1}

  - name: ProxyshiftHandoverStuck
    interval: 1m
    input_series:
      - series: 'proxyshift_handover_step{instance="stuck", step="sync"}'
        values: 1x30
      - series: 'proxyshift_handover_step{instance="slow", step="switch"}'
        values: 1x14 0x15
      - series: 'proxyshift_handover_step{instance="slow", step="sync"}'
        values: 0x14 1x15
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftHandoverStuck", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftHandoverStuck", alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{instance="stuck", step="sync", severity="warning"}', value: 1}

  - name: ProxyshiftStandbyFrozen
    interval: 1m
    input_series:
      - series: 'proxyshift_source_up{instance="unsynced", source="api"}'
        values: 0x5
      - series: 'proxyshift_standby_age_seconds{instance="unsynced"}'
        values: 1+60x5
      - series: 'proxyshift_handover_step{instance="unsynced", step="sync"}'
        values: 1x5
      - series: 'proxyshift_mode{instance="unsynced", mode="nftables"}'
        values: 1x5
      - series: 'proxyshift_source_up{instance="absent", source="api"}'
        values: 0x5
      - series: 'proxyshift_standby_age_seconds{instance="absent"}'
        values: 1+60x5
      - series: 'proxyshift_handover_step{instance="absent", step="switch"}'
        values: 1x5
      - series: 'proxyshift_mode{instance="absent", mode="nftables"}'
        values: 0x5
      - series: 'proxyshift_source_up{instance="armed", source="api"}'
        values: 0x5
      - series: 'proxyshift_standby_age_seconds{instance="armed"}'
        values: 1+60x5
      - series: 'proxyshift_handover_step{instance="armed", step="switch"}'
        values: 1x5
      - series: 'proxyshift_mode{instance="armed", mode="nftables"}'
        values: 1x5
      - series: 'proxyshift_source_up{instance="following", source="api"}'
        values: 1x5
      - series: 'proxyshift_standby_age_seconds{instance="following"}'
        values: 1+60x5
      - series: 'proxyshift_handover_step{instance="following", step="sync"}'
        values: 1x5
      - series: 'proxyshift_mode{instance="following", mode="nftables"}'
        values: 0x5
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftStandbyFrozen", alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{instance="unsynced", source="api", severity="critical"}', value: 1}
          - {labels: '{instance="absent", source="api", severity="critical"}', value: 1}

  - name: ProxyshiftStandbyTooOld
    interval: 1m
    input_series:
      - series: 'proxyshift_standby_age_seconds{instance="old"}'
        values: 0+60x40
      - series: 'proxyshift_standby_age_seconds{instance="yielded"}'
        values: 0+60x30 0x9
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftStandbyTooOld", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftStandbyTooOld", alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{instance="old", severity="critical"}', value: 1}

  - name: ProxyshiftAgentDown
    interval: 1m
    input_series:
      - series: 'up{instance="own-job", job="proxyshift"}'
        values: 0x20
      - series: 'up{instance="shared-job", job="pods"}'
        values: 1x4 0x15
      - series: 'proxyshift_build_info{instance="shared-job", job="pods", version="1"}'
        values: 1x4 stale
      - series: 'up{instance="restarted", job="proxyshift"}'
        values: 1x6 0x3 1x9
      - series: 'up{instance="another-program", job="pods"}'
        values: 0x20
    promql_expr_test:
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftAgentDown", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertname, alertstate) (ALERTS{alertname="ProxyshiftAgentDown", alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{instance="own-job", job="proxyshift", severity="warning"}', value: 1}
          - {labels: '{instance="shared-job", job="pods", severity="warning"}', value: 1}
