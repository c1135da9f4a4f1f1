//! kube-proxy's configuration file, for another mode.

use anyhow::{Context, anyhow};
use proxyshift_cluster::ProxyDaemonSet;
use proxyshift_model::{Mode, ProxyConfig, Setting, Translation};
use proxyshift_terminal::{BAD, GOOD, PLAIN, Page, yaml};
use serde_json::{Value, json};
use similar::TextDiff;

pub struct Translated {
    /// The ConfigMap's key.
    pub key: String,
    pub text: String,
    /// In force now, and without a counterpart.
    pub dropped: Vec<Setting>,
}

pub fn translate(stock: &ProxyDaemonSet, to: Mode) -> anyhow::Result<Translated> {
    let (config, from) =
        (stock.config().map_err(|why| anyhow!(why))?, stock.mode().map_err(|why| anyhow!(why))?);
    let (key, text) = stock.config_file().context(
        "flags alone configure this kube-proxy, so there is no ConfigMap to copy: use rollout --arm-all",
    )?;
    let translation = Translation::between(&config, from, &config, to);
    let mut document = ProxyConfig::document(text.as_bytes())?;
    document["mode"] = json!(to);
    for Setting { path, value } in translation.settings() {
        // The file has been read as a configuration, so each section is a map or null.
        *path.split('.').fold(&mut document, |section, field| &mut section[field]) = value.clone();
    }
    Ok(Translated { key, text: yaml(&document), dropped: translation.dropped })
}

/// Of the settings alone, whatever the two files' layout.
pub fn diff(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| {
        ProxyConfig::document(text.as_bytes()).map_or(text.to_owned(), |document: Value| yaml(&document))
    });
    TextDiff::from_lines(&old, &new).unified_diff().context_radius(3).to_string()
}

pub fn show_diff(page: &mut Page, diff: &str) {
    for line in diff.lines() {
        let style = match line.as_bytes().first() {
            Some(b'+') => GOOD,
            Some(b'-') => BAD,
            _ => PLAIN,
        };
        page.line(style, format!("    {line}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stock(config: &str) -> ProxyDaemonSet {
        let container = json!({
            "image": "p:v1.34.3",
            "args": ["--config=/etc/c"],
            "volumeMounts": [{"name": "v", "mountPath": "/etc"}],
        });
        let pod = json!({"containers": [container], "volumes": [{"name": "v", "configMap": {"name": "kube-proxy"}}]});
        ProxyDaemonSet {
            object: json!({"spec": {"template": {"spec": pod}}}),
            config_map: Some(json!({"data": {"c": config}})),
        }
    }

    #[test]
    fn only_the_mode_and_what_it_would_lose_change() {
        let clean = "kind: KubeProxyConfiguration\nmode: ipvs\nfuture: \"yes\"\nnftables:\niptables: {masqueradeAll: true}\nipvs: {scheduler: lc}\n";
        let as_json = ProxyConfig::document(clean.as_bytes()).unwrap().to_string();
        for text in [clean, &format!("\u{feff}{}", clean.replace('\n', "\r\n")), &as_json] {
            let translated = translate(&stock(text), Mode::Nftables).unwrap();
            let diff = diff(text, &translated.text);
            let changed: Vec<_> = diff.lines().filter(|line| line.starts_with(['+', '-'])).collect();
            assert_eq!(
                changed,
                ["-mode: ipvs", "-nftables: null", "+mode: nftables", "+nftables:", "+  masqueradeAll: true"]
            );
            assert!(translated.text.contains("future: \"yes\""), "{}", translated.text);
            assert_eq!(translated.dropped, [Setting::new("ipvs.scheduler", "lc")]);
        }
    }

    #[test]
    fn a_section_of_the_wrong_kind_is_an_error() {
        let text = "kind: KubeProxyConfiguration\niptables: {masqueradeAll: true}\nnftables: 3";
        assert!(translate(&stock(text), Mode::Nftables).is_err());
    }
}
