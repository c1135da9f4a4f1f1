//! Takes tokens, keys and passwords out of text. No file that is meant to hold them is read in the first place.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

const REMOVED: &str = "REMOVED";
const SHORTEST: usize = "://a@".len();
const NAMES: &str = r"(?i:token|pass(?:w(?:or)?d|phrase)|auth_pass|secret|credentials?|authorization|(?:private|api|access|secret)[-_]?key|key[-_]data)";

/// Each keeps its first group, and loses the rest.
static SECRETS: LazyLock<[Regex; 8]> = LazyLock::new(|| {
    [
        r"()(?s:-----BEGIN [A-Z ]*KEY-----.*?(?:-----END [A-Z ]*-----|$))",
        // A JSON Web Token, k3s's, and kubeadm's.
        r"()(?:eyJ[\w-]{8,}\.[\w-]+\.[\w-]*|K10[0-9a-f]{20,}::\S+|\b[a-z0-9]{6}\.[a-z0-9]{16}\b)",
        r#"(?i)((?:^|[^\w/-])(?:bearer|basic) +)[^\s"']+"#,
        r#"(?i)(authorization: )[^\n"']+"#,
        // The operator's own command may print anything.
        r"(the switch command failed \(.*?\): ).*",
        r"(://)[^/\s@]+@",
        &format!(r#"({NAMES}\\?["']?[ \t]*[=:][ \t]*)(?:\\?"[^"\n]*"|'[^'\n]*'|\S+)"#),
        &format!(r"((?:--[\w-]*{NAMES}|auth_pass)[ \t]+)\S+"),
    ]
    .map(|pattern| Regex::new(pattern).expect("the patterns are valid"))
});

static SECRET_NAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{NAMES}$")).expect("the pattern is valid"));

pub fn text(text: &str) -> String {
    SECRETS.iter().fold(text.to_owned(), |text, secret| {
        secret.replace_all(&text, format!("${{1}}{REMOVED}")).into_owned()
    })
}

/// Overwrites in place the secrets in the text among `bytes`, so that a binary format stays whole.
pub fn mask(bytes: &mut [u8]) {
    for run in bytes.split_mut(|byte| !(b' '..=b'~').contains(byte)).filter(|run| run.len() >= SHORTEST) {
        let words = String::from_utf8_lossy(run).into_owned();
        for found in SECRETS.iter().flat_map(|secret| secret.captures_iter(&words)) {
            run[found.get(1).map_or(0, |kept| kept.end())..found.get_match().end()].fill(b'x');
        }
    }
}

pub fn json(value: Value) -> Value {
    match value {
        Value::String(words) => text(&words).into(),
        Value::Array(items) => {
            // In a command line, a flag's value may be the next word.
            let mut follows_flag = false;
            let item = |item: Value| {
                let is_flag =
                    item.as_str().is_some_and(|word| word.starts_with("--") && SECRET_NAME.is_match(word));
                if std::mem::replace(&mut follows_flag, is_flag) { REMOVED.into() } else { json(item) }
            };
            items.into_iter().map(item).collect()
        }
        Value::Object(fields) => {
            // Any variable of a container may be a secret.
            let is_variable = fields.len() == 2 && fields.contains_key("name");
            let field = |(name, value): (String, Value)| {
                let is_secret = SECRET_NAME.is_match(&name) || (is_variable && name == "value");
                (name, if is_secret { REMOVED.into() } else { json(value) })
            };
            fields.into_iter().map(field).collect()
        }
        plain => plain,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_go_and_the_rest_stays() {
        for secret in [
            "-H 'Authorization: Bearer hunter2'",
            "Token: hunter2",
            "Authorization: Token hunter2",
            "SECRET_KEY=hunter2 --passphrase hunter2",
            "the switch command failed (exit status: 22): + curl -u admin:hunter2",
            r#"{"client-key-data": "hunter2 hunter2"}"#,
            r#"msg="{\"password\":\"hunter2\"}""#,
            "k3s agent --token hunter2",
            "AWS_SECRET_ACCESS_KEY=hunter2",
            "https://me:hunter2@proxy.invalid/",
            "sent eyJhbGciOiJSUzI1.hunter2.hunter2",
            "joined by abcdef.hunter2hunter2ab",
            "K10abcdef0123456789abcdef::server:hunter2",
            "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
            "-----BEGIN PRIVATE KEY-----\nhunter2",
        ] {
            assert!(!text(secret).contains("hunter2"), "{}", text(secret));
        }
        let mut rule = *b"\x0c\0token=hunter2\0ns/basic cluster IP";
        mask(&mut rule);
        assert_eq!(&rule, b"\x0c\0token=xxxxxxx\0ns/basic cluster IP");
        let plain =
            "https://10.0.0.1:6443 10.96.0.10:53/udp KUBE-SVC-TCOU7JCQXEZGVUNU default/token-service:http";
        assert_eq!(text(plain), plain);
        let object = json!({"env": [{"name": "A", "value": "hunter2"}], "token": {"a": "hunter2"}, "args": ["--token", "hunter2", "--v=2"]});
        assert_eq!(
            json(object),
            json!({"env": [{"name": "A", "value": REMOVED}], "token": REMOVED, "args": ["--token", REMOVED, "--v=2"]})
        );
    }
}
