//! Whatever kubectl can connect with, the plugin can.

use std::fs;

use proxyshift_lab::{Api, Lab, eventually};
use serde_json::{Value, json};

use crate::agent_support::operator;

/// Unsigned, since only kubectl looks inside: `{"exp":1}`, and one that lasts until 2100.
const EXPIRED: &str = "e30.eyJleHAiOjF9.e30";
const FRESH: &str = "e30.eyJleHAiOjQxMDI0NDQ4MDB9.e30";
const ISSUER: &str = "http://127.0.0.1:8001/issuer";

#[test]
#[ignore = "needs root: cargo lab test"]
fn old_certificates_rare_keys_and_expired_tokens_connect_as_with_kubectl() {
    let lab = Lab::new();
    let operator = operator(&lab);
    let admin: Value = serde_json::from_slice(&fs::read(lab.api.kubeconfig()).unwrap()).unwrap();
    let connects = |user: Value| {
        let mut config = admin.clone();
        config["users"][0]["user"] = user;
        lab.write("tried", config.to_string());
        operator.try_sh("kubectl proxyshift status --kubeconfig tried").success().says("1 without an agent");
        operator.sh("kubectl --kubeconfig tried get nodes");
    };
    operator.sh(r#"for curve in P-256 P-521; do
            openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:$curve -nodes -keyout $curve.key -subj /O=system:masters/CN=old |
                openssl x509 -req -CA clients.crt -CAkey sa.key -out $curve.crt
        done"#);
    for curve in ["P-256", "P-521"] {
        connects(json!({"client-certificate": format!("{curve}.crt"), "client-key": format!("{curve}.key")}));
    }
    // The agent has no kubectl to go through.
    lab.write("tried", fs::read_to_string(lab.path("tried")).unwrap().replace("P-521", "P-256"));
    crate::agent_support::start(&lab.env("KUBECONFIG", lab.path("tried")), "--node-name node1").stop();
    operator.sh("kubectl patch node node1 --subresource status --type json -p '[{\"op\": \"remove\", \"path\": \"/status/conditions\"}]'");
    connects(json!({"tokenFile": lab.write("token", "admin\n")}));

    // A server that is its own authority, and an issuer that replaces the refresh token.
    operator.sh(&format!(
        "openssl req -x509 -key P-521.key -subj /CN=own -addext subjectAltName=IP:192.168.50.1 -out pki/apiserver.crt
         cp P-521.key pki/apiserver.key; echo {FRESH},oidc,3,system:masters >>tokens"
    ));
    lab.api.start();
    connects(json!({"token": "admin"}));
    lab.write(
        "issuer/.well-known/openid-configuration",
        json!({"token_endpoint": format!("{ISSUER}/token.json")}).to_string(),
    );
    lab.write(
        "issuer/token.json",
        json!({"access_token": "a", "id_token": FRESH, "refresh_token": "second"}).to_string(),
    );
    let issuer = operator.spawn("exec kubectl proxy --www issuer --www-prefix /issuer/ --api-prefix /api/");
    eventually("the issuer serves", || issuer.stdout().contains("Starting"));
    let settings =
        json!({"idp-issuer-url": ISSUER, "client-id": "a", "id-token": EXPIRED, "refresh-token": "first"});
    connects(json!({"auth-provider": {"name": "oidc", "config": settings}}));
    assert!(fs::read_to_string(lab.path("tried")).unwrap().contains("refresh-token: second"));

    let wrong = format!("--server {} --certificate-authority clients.crt", Api::URL);
    operator.sh(&format!("kubectl --kubeconfig tried config set-cluster lab {wrong}"));
    operator.try_sh("kubectl proxyshift status --kubeconfig tried").exits(3).says("certificate");
    eventually("no kubectl is left", || {
        operator.try_sh("pgrep -f 'unix-socke[t]' || ls /run/tmp.*").code != 0
    });
}
