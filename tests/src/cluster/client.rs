use serde_json::{Value, json};

use super::server::{ADMIN_TOKEN, CERTIFICATE};
use crate::{Api, NODE_NAME, Output};

/// What the API server answered. The status is 0 if it did not; a body that is not JSON is a string.
#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub body: Value,
}

impl Response {
    pub fn ok(&self) -> bool {
        (200..300).contains(&self.status)
    }
}

impl Api {
    /// One request as the administrator. A PATCH is a JSON merge patch.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Option<Value>) -> Response {
        let config = curl_request(method, path, body.as_ref());
        let output =
            self.host.run(&["curl", "--disable", "--write-out", "\n%{http_code}", "--config", "-"], &config);
        let (body, status) = output.stdout.rsplit_once('\n').unwrap_or_default();
        let body = serde_json::from_str(body).unwrap_or_else(|_| format!("{body}{}", output.stderr).into());
        Response { status: status.parse().unwrap_or(0), body }
    }

    #[track_caller]
    fn must(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        let response = self.request(method, path, body);
        assert!(response.ok(), "{method} {path}: {} {}", response.status, response.body);
        response.body
    }

    /// Like `post`, `patch` and `delete`, this asserts success and gives the body.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.must("GET", path, None)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.must("POST", path, Some(body))
    }

    #[track_caller]
    pub fn patch(&self, path: &str, body: Value) -> Value {
        self.must("PATCH", path, Some(body))
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Value {
        self.must("DELETE", path, None)
    }

    /// Many requests at once, in no order.
    #[track_caller]
    pub(crate) fn batch(&self, requests: impl Iterator<Item = (&'static str, String, Value)>) {
        let requests: Vec<_> = requests
            .map(|(method, path, body)| curl_request(method, &path, Some(&body)) + "fail-with-body\n")
            .collect();
        if !requests.is_empty() {
            let curl =
                "curl --disable --no-progress-meter --parallel --parallel-max 8 --fail-early --config -";
            let output = self.host.run(&curl.split(' ').collect::<Vec<_>>(), &requests.join("next\n"));
            let refusals: Vec<_> =
                output.stdout.lines().filter(|line| line.contains("\"Failure\"")).collect();
            assert!(output.code == 0, "{}{}", output.stderr, refusals.join("\n"));
        }
    }

    /// Runs `kubectl ARGS` as the administrator, whatever its exit code. `args` are shell words.
    #[track_caller]
    pub fn kubectl(&self, args: &str) -> Output {
        self.host.try_sh(&format!("exec kubectl {args}"))
    }

    /// The administrator's, for a port on which nothing listens.
    #[track_caller]
    pub fn unreachable_kubeconfig(&self) -> std::path::PathBuf {
        self.host.write("unreachable.kubeconfig", self.host.sh("sed s/:6443/:6444/ \"$KUBECONFIG\""))
    }

    /// Applies a YAML manifest, which may hold several documents.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.host.run(&["kubectl", "apply", "--server-side", "--filename=-"], manifest).success();
    }

    #[track_caller]
    pub fn node(&self) -> Value {
        self.get(&format!("/api/v1/nodes/{NODE_NAME}"))
    }

    /// Sets an annotation on the Node.
    #[track_caller]
    pub fn annotate(&self, key: &str, value: &str) {
        self.patch(&format!("/api/v1/nodes/{NODE_NAME}"), json!({"metadata": {"annotations": {key: value}}}));
    }

    #[track_caller]
    pub fn annotation(&self, key: &str) -> Option<String> {
        self.node()["metadata"]["annotations"][key].as_str().map(str::to_owned)
    }

    /// Asks the agent for something, such as `cleanup@1`, and gives its status once the phase is final.
    #[track_caller]
    pub fn ask_agent(&self, request: &str) -> Value {
        self.annotate("proxyshift.dev/request", request);
        self.agent_outcome(request)
    }

    /// Waits for the agent's final status for `request`.
    #[track_caller]
    pub fn agent_outcome(&self, request: &str) -> Value {
        crate::eventually(&format!("the agent has finished {request}"), || {
            let status: Value = serde_json::from_str(&self.annotation("proxyshift.dev/status")?).ok()?;
            (status["request"] == request && status["phase"] != "Running").then_some(status)
        })
    }
}

/// One request in curl's configuration syntax, whose strings are quoted like JSON's.
fn curl_request(method: &str, path: &str, body: Option<&Value>) -> String {
    let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
    let data = body.map(|body| format!("data-raw = {}\n", json!(body.to_string()))).unwrap_or_default();
    format!(
        "url = {}\nrequest = {method}\ncacert = {CERTIFICATE}\nsilent\nshow-error\ngloboff\nuser-agent = lab\nmax-time = 60\n\
         header = \"Authorization: Bearer {ADMIN_TOKEN}\"\nheader = \"Content-Type: application/{kind}\"\n{data}",
        json!(format!("{}{path}", Api::URL)),
    )
}
