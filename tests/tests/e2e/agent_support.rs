//! An agent under the manifest's own account, and what it shows.

use std::{collections::BTreeMap, fs, path::PathBuf};

use proxyshift_lab::{Api, Host, Lab, NODE_NAME, Output, Process, Response, eventually};
use serde_json::{Value, json};

pub const MANIFEST: &str = include_str!("../../../deploy/proxyshift.yaml");
pub const REQUEST: &str = "proxyshift.dev/request";
pub const STATUS: &str = "proxyshift.dev/status";

pub type Series = BTreeMap<String, f64>;

/// Applies the manifest, and gives the node with the environment of the agent's pod.
pub fn deploy(lab: &Lab) -> Host {
    deploy_on(lab, NODE_NAME)
}

/// The same for any Node, which is made if it is missing. The host is still the lab's one node, so a second agent
/// needs its own `--listen` and `--state-dir`.
pub fn deploy_on(lab: &Lab, node: &str) -> Host {
    lab.api.apply(MANIFEST);
    let account = Account::on(lab, "proxyshift", node);
    let pod = lab.env("KUBECONFIG", account.kubeconfig()).env("NODE_NAME", node);
    eventually("the policy applies", || {
        let label = json!({"metadata": {"labels": {"foreign": "1"}}});
        let answer = account.send("PATCH", &format!("/api/v1/nodes/{node}/status?dryRun=All"), &label);
        answer.body.to_string().contains("may change no label")
    });
    eventually("the roles apply", || pod.try_sh("kubectl auth can-i create events").code == 0);
    pod
}

/// The agent's account, with one token.
pub struct Account<'a> {
    lab: &'a Lab,
    name: String,
    token: String,
}

impl<'a> Account<'a> {
    /// With the token of a pod on `node`. Unlike one bound to the Node itself, it outlives that Node.
    pub fn on(lab: &'a Lab, namespace: &str, node: &str) -> Self {
        let name = format!("agent-{node}");
        let containers = json!([{"name": "agent", "image": "proxyshift"}]);
        let spec = json!({"nodeName": node, "serviceAccountName": "proxyshift", "containers": containers});
        for (path, object) in [
            ("nodes".to_owned(), json!({"metadata": {"name": node}})),
            (format!("namespaces/{namespace}/pods"), json!({"metadata": {"name": name}, "spec": spec})),
        ] {
            let answer = lab.api.request("POST", &format!("/api/v1/{path}"), Some(object));
            assert!(answer.ok() || answer.status == 409, "{answer:?}");
        }
        let pod = json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}});
        Self::mint(lab, namespace, "proxyshift", name, pod)
    }

    /// With a token that names no Node.
    pub fn unbound(lab: &'a Lab, namespace: &str) -> Self {
        Self::mint(lab, namespace, "proxyshift", "agent".into(), json!({}))
    }

    /// Another account of the manifest's.
    pub fn of(lab: &'a Lab, account: &str) -> Self {
        Self::mint(lab, "proxyshift", account, account.into(), json!({}))
    }

    fn mint(lab: &'a Lab, namespace: &str, account: &str, name: String, spec: Value) -> Self {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let answer = lab.api.post(&path, json!({"spec": spec}));
        Self { lab, name, token: answer["status"]["token"].as_str().unwrap().into() }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.lab.api.kubeconfig()).unwrap()).unwrap();
        config["users"][0]["user"] = json!({"token": self.token});
        self.lab.write(&format!("{}.kubeconfig", self.name), config.to_string())
    }

    /// One request. A PATCH is a strategic merge patch, as the agent's are.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Response {
        let kind = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
        let headers =
            [format!("Authorization: Bearer {}", self.token), format!("Content-Type: application/{kind}")];
        let url = format!("{}{path}", Api::URL);
        // Over HTTP/2, an answer that comes before the body is read resets the stream.
        let curl = "curl --disable -sS --http1.1 --cacert pki/apiserver.crt --data-binary @- --write-out \n%{http_code}";
        let mut argv: Vec<_> = curl.split(' ').collect();
        argv.extend(["-X", method, "-H", &headers[0], "-H", &headers[1], &url]);
        let output = self.lab.ext.run(&argv, &body.to_string()).success();
        let (body, status) = output.stdout.rsplit_once('\n').unwrap();
        Response { status: status.parse().unwrap(), body: serde_json::from_str(body).unwrap() }
    }
}

pub fn start(host: &Host, arguments: &str) -> Process {
    let agent = host.spawn_proxyshift(&format!("agent {arguments}"));
    eventually("the agent is ready", || {
        assert!(agent.is_running(), "the agent ended: {}", agent.stderr());
        code(host, "readyz") == Some(200)
    });
    agent
}

/// The outside host, where kubectl finds the plugin.
pub fn operator(lab: &Lab) -> Host {
    lab.ext.sh(r#"ln -sf "$(dirname "$(readlink -f bin/proxyshift)")/kubectl-proxyshift" bin/"#);
    lab.ext.clone()
}

pub fn spawn_plugin(lab: &Lab, args: &str) -> Process {
    lab.ext.spawn(&format!(r#"exec "$(dirname "$(readlink -f bin/proxyshift)")/kubectl-proxyshift" {args}"#))
}

#[track_caller]
pub fn prints(process: &Process, text: &str) {
    eventually(&format!("the plugin prints \"{text}\""), || {
        assert!(process.is_running(), "{}{}", process.stdout(), process.stderr());
        process.stdout().contains(text)
    });
}

#[track_caller]
pub fn plugin(lab: &Lab, args: &str) -> Output {
    spawn_plugin(lab, args).wait()
}

pub fn code(host: &Host, page: &str) -> Option<u16> {
    host.http_get(&format!("http://127.0.0.1:19249/{page}")).map(|(code, _)| code)
}

pub fn series(page: &str) -> Series {
    let samples = page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect()
}

/// The agent's series, without their `proxyshift_`.
pub fn scrape(host: &Host) -> Series {
    let (_, page) = host.http_get("http://127.0.0.1:19249/metrics").expect("the agent serves metrics");
    series(&page)
        .into_iter()
        .map(|(name, value)| (name.strip_prefix("proxyshift_").unwrap().into(), value))
        .collect()
}

pub fn total(series: &Series, prefix: &str) -> f64 {
    series.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, value)| value).sum()
}

pub fn status(lab: &Lab) -> Value {
    lab.api.annotation(STATUS).map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
}

/// Waits until the running `request` is at `step` and says `words`, and gives all that it says.
#[track_caller]
pub fn shows(lab: &Lab, request: &str, step: &str, words: &str) -> String {
    eventually(&format!("{request} is at {step} and says \"{words}\""), || {
        let now = Some(status(lab)).filter(|now| now["request"] == request)?;
        assert_eq!(now["phase"], "Running", "{now:#}");
        now["message"].as_str().filter(|text| now["step"] == step && text.contains(words)).map(str::to_owned)
    })
}

pub fn mode_label(lab: &Lab) -> Value {
    lab.api.node()["metadata"]["labels"]["proxyshift.dev/mode"].clone()
}

pub fn condition(lab: &Lab, kind: &str) -> Value {
    let node = lab.api.node();
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).cloned().unwrap_or_default()
}

pub fn residue(lab: &Lab) -> Value {
    condition(lab, "KubeProxyResidue")["status"].clone()
}

/// `REASON REQUEST` for each request that has ended, oldest first.
pub fn request_events(lab: &Lab) -> Vec<String> {
    let events = lab.api.get("/api/v1/namespaces/default/events?fieldSelector=source%3Dproxyshift");
    let line = |event: &Value| {
        let (request, _) = event["message"].as_str()?.split_once(": ")?;
        Some(format!("{} {request}", event["reason"].as_str()?.strip_prefix("Request")?))
    };
    events["items"].as_array().unwrap().iter().filter_map(line).collect()
}

/// How many writes to a Node's status the API server has taken, those that changed nothing included.
pub fn status_writes(lab: &Lab) -> f64 {
    let page = lab.api.get("/metrics");
    let counts = page.as_str().unwrap().lines().filter(|line| {
        line.starts_with("apiserver_request_total{") && line.contains(r#"subresource="status",verb="PATCH""#)
    });
    let counts = counts.filter(|line| line.contains(r#"resource="nodes""#) && line.contains(r#"dry_run="""#));
    counts.map(|line| total(&series(line), "")).sum()
}
