//! The plugin's two read-only commands, against a real API server.

use proxyshift_lab::{Lab, Proxy, Service, eventually};
use serde_json::{Value, json};

use crate::agent_support::{deploy, plugin, start};

/// No request matches the webhooks' rule, so none is ever called.
const CLUSTER: &str = r#"
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: default}}
- apiVersion: v1
  kind: ConfigMap
  metadata: {name: kube-proxy, namespace: kube-system}
  data: {config.conf: "{kind: KubeProxyConfiguration, mode: ipvs}"}
- apiVersion: apps/v1
  kind: DaemonSet
  metadata: {name: kube-proxy, namespace: kube-system, labels: {eks.amazonaws.com/component: kube-proxy}}
  spec:
    selector: {matchLabels: {app: proxy}}
    template:
      metadata: {labels: {app: proxy}}
      spec:
        containers:
        - name: kube-proxy
          image: kube-proxy:v1.34.3
          command: [kube-proxy, --config=/etc/proxy/config.conf]
          volumeMounts: [{name: config, mountPath: /etc/proxy}]
        volumes: [{name: config, configMap: {name: kube-proxy}}]
- apiVersion: v1
  kind: Service
  metadata: {name: edge}
  spec: {type: NodePort, externalTrafficPolicy: Local, externalIPs: [192.168.50.99], ports: [{port: 80}]}
- {apiVersion: v1, kind: Service, metadata: {name: alias}, spec: {type: ExternalName, externalName: hook.invalid}}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: edge, labels: {kubernetes.io/service-name: edge}}
  addressType: IPv4
  endpoints: [{addresses: [10.244.0.3], nodeName: old}]
- apiVersion: v1
  kind: Pod
  metadata: {name: static, annotations: {kubernetes.io/config.mirror: hunter2}}
  spec: {nodeName: old, containers: [{name: a, image: a}], volumes: [{name: a, configMap: {name: a}}]}
- apiVersion: networking.k8s.io/v1
  kind: Ingress
  metadata:
    name: shop
    annotations: {nginx.ingress.kubernetes.io/server-snippet: hunter2, nginx.ingress.kubernetes.io/auth-url: hunter2}
  spec: {defaultBackend: {service: {name: edge, port: {number: 80}}}}
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingWebhookConfiguration
  metadata: {name: policy}
  webhooks:
  - &hook
    name: gone.lab.invalid
    clientConfig: {service: {namespace: default, name: gone}}
    rules: [{apiGroups: [lab.invalid], apiVersions: [v1], resources: [things], operations: [CREATE]}]
    admissionReviewVersions: [v1]
    sideEffects: None
  - {<<: *hook, name: edge.lab.invalid, clientConfig: {service: {namespace: default, name: edge}}}
  - {<<: *hook, name: alias.lab.invalid, clientConfig: {service: {namespace: default, name: alias}}}
- apiVersion: apiregistration.k8s.io/v1
  kind: APIService
  metadata: {name: v1beta1.metrics.k8s.io}
  spec: {group: metrics.k8s.io, version: v1beta1, groupPriorityMinimum: 1, versionPriority: 1, service: {namespace: default, name: gone}}
"#;

fn checks(context: &Value) -> Vec<&Value> {
    ["checks", "checklist"].iter().flat_map(|list| context[list].as_array().unwrap()).collect()
}

/// `check group: item`, one a line.
fn outline(context: &Value) -> String {
    let mut lines = String::new();
    for check in checks(context) {
        for group in check["groups"].as_array().unwrap() {
            for item in group["items"].as_array().unwrap() {
                let [check, group, item] =
                    [&check["id"], &group["id"], item].map(|text| text.as_str().unwrap());
                lines += &format!("{check} {group}: {item}\n");
            }
        }
    }
    lines
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn audit_finds_each_item_and_says_where_it_could_not_look() {
    let lab = Lab::new();
    lab.api.apply(CLUSTER);
    let status = json!({"nodeInfo": {"kernelVersion": "5.4.0-1"}});
    lab.api.post(
        "/api/v1/nodes",
        json!({"metadata": {"name": "old", "labels": {"pool": "old"}}, "status": status}),
    );
    lab.api.get("/api/v1/endpoints");
    eventually("the APIService has a status", || {
        let service = lab.api.get("/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io");
        service["status"]["conditions"].is_array()
    });

    let audit = plugin(&lab, "audit -o json").success().json();
    let (context, found) = (&audit["contexts"][0], outline(&audit["contexts"][0]));
    assert_eq!([&context["kube_proxy"][0]["mode"], &context["kube_proxy"][0]["managed_by"]], ["ipvs", "EKS"]);
    let expected = "\
        nodes old-kernel: old\n\
        services external-local: default/edge\n\
        services node-port-addresses: default/edge\n\
        external-ips external-ips: default/edge\n\
        static-pods mirror-pods: default/static (configMap)\n\
        metrics-api unavailable: v1beta1 (ServiceNotFound)\n\
        deprecated-apis no-removal-planned: v1 endpoints\n\
        webhooks refusing: validating policy/gone.lab.invalid\n\
        webhooks fail-closed: validating policy/edge.lab.invalid\n\
        webhooks fail-closed-outside: validating policy/alias.lab.invalid\n\
        ingress-nginx snippets: server-snippet (1)\n\
        ingress-nginx with-snippets: default/shop\n\
        ingress-nginx annotations: auth-url (1)\n";
    assert_eq!(found, expected);
    let wide = plugin(&lab, "audit -o wide").success().says("ipvs in an add-on managed by EKS");
    assert!(!format!("{audit}{wide}").contains("hunter2"));

    // The one selected node has the Local Service's endpoint.
    let selected = plugin(&lab, "audit -l pool=old -o json").success().json();
    assert!(!outline(&selected["contexts"][0]).contains("external-local"), "{selected:#}");

    let nobody = lab.api.unbound_kubeconfig_for("default", "default");
    let refused = plugin(&lab, &format!("audit --kubeconfig {} -o json", nobody.display())).exits(3).json();
    let statuses = Vec::from_iter(checks(&refused["contexts"][0]).into_iter().map(|check| &check["status"]));
    assert_eq!(statuses, ["could-not-look"; 10]);
    plugin(&lab, "report --as nobody").exits(3).says("cannot list Nodes");

    lab.sh("cp \"$KUBECONFIG\" two; export KUBECONFIG=two
        kubectl config set-cluster closed --server=https://127.0.0.1:1
        kubectl config set-context closed --cluster=closed --user=lab");
    let both = plugin(&lab, "audit --kubeconfig two --contexts closed,lab -o json").exits(3).json();
    assert!(both["contexts"][0]["error"].as_str().unwrap().contains("refused"), "{both:#}");
    assert_eq!(outline(&both["contexts"][1]), expected);
    plugin(&lab, "audit --kubeconfig two --all-contexts")
        .exits(3)
        .says("Context closed: COULD NOT LOOK")
        .says("EKS");

    // A second DaemonSet that makes no whole split, and three replacements beside both.
    let (sets, maps) =
        ("/apis/apps/v1/namespaces/kube-system/daemonsets", "/api/v1/namespaces/kube-system/configmaps");
    for (name, container) in [("kube-proxy-nftables", "kube-proxy"), ("cilium", "cilium-agent")] {
        let mut spec = lab.api.get(&format!("{sets}/kube-proxy"))["spec"].take();
        spec["template"]["spec"]["containers"][0]["name"] = json!(container);
        let labels = json!({"proxyshift.dev/kube-proxy": "nftables"});
        lab.api.post(sets, json!({"metadata": {"name": name, "labels": labels}, "spec": spec}));
    }
    for name in ["antrea-agent", "ovnkube-node"] {
        let mut spec = lab.api.get(&format!("{sets}/kube-proxy"))["spec"].take();
        spec["template"]["spec"]["containers"] = json!([{"name": name, "image": name}]);
        spec["template"]["spec"]["volumes"] = json!([{"name": "c", "configMap": {"name": "antrea-config"}}]);
        lab.api.post(sets, json!({"metadata": {"name": name}, "spec": spec}));
    }
    let antrea = json!({"antrea-agent.conf": "antreaProxy: {proxyAll: true}"});
    lab.api.post(maps, json!({"metadata": {"name": "antrea-config"}, "data": antrea}));
    lab.api.post(
        maps,
        json!({"metadata": {"name": "cilium-config"}, "data": {"kube-proxy-replacement": "true"}}),
    );
    lab.api.patch(
        &format!("{maps}/kube-proxy"),
        json!({"data": {"config.conf": "kind: KubeProxyConfiguration"}}),
    );
    plugin(&lab, "audit")
        .success()
        .says("iptables (unset: the release's default) in DaemonSet kube-proxy-nftables")
        .says("The split is not whole")
        .says("Cilium and Antrea and OVN-Kubernetes serve Services");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn report_shows_what_a_real_agent_recorded() {
    let lab = Lab::new();
    lab.api.create([Service::probe()]);
    lab.start_proxy(Proxy::mode("iptables"));
    let shows = |text: &str| {
        eventually(&format!("the report says \"{text}\""), || {
            plugin(&lab, "report").success().stdout.contains(text)
        });
    };
    shows("Incomplete: 0 of 1 node in nftables mode; 1 without an agent.");

    let script = lab.write("switch.sh", lab.restart_command(Proxy::mode("iptables")));
    let _agent = start(&deploy(&lab), &format!("--exec 'sh {}'", script.display()));
    assert_eq!(lab.api.ask_agent("migrate")["phase"], "Succeeded");
    shows("Passed: 1 of 1 node in nftables mode");
    shows("with 1 of 1 node checked");
    shows("| Parity of routes | 1 passed |");
    shows("| Conntrack entries | 1 passed |");
    shows("Not measured: Traffic probes;");
    let audit = plugin(&lab, "audit -o json").success().json();
    assert_eq!(audit["contexts"][0]["pools"][0]["modes"]["nftables"], 1, "{audit:#}");

    assert_eq!(lab.api.ask_agent("rollback")["phase"], "Succeeded");
    shows("Problems: 0 of 1 node in nftables mode; 1 rolled back.");
}
