//! What the stock objects become, with nothing lost that was changed during the split.

use std::collections::BTreeSet;

use anyhow::ensure;
use proxyshift_cluster::{ProxyDaemonSet, Split};
use proxyshift_model::{Mode, ProxyConfig};
use proxyshift_terminal::yaml;
use serde_json::{Value, json};

use crate::{
    configuration::translate,
    objects::{ORIGINAL_ANNOTATION, STRATEGY_ANNOTATION},
};

/// The stock ConfigMap's next configuration.
pub struct Config {
    pub key: String,
    pub text: String,
    /// What the operator should know about it.
    pub notes: Vec<String>,
}

/// `None` if it names `mode` already.
pub fn config(split: &Split, stock: &ProxyDaemonSet, mode: Mode) -> anyhow::Result<Option<Config>> {
    if stock.mode().ok() == Some(mode) {
        return Ok(None);
    }
    let second = split.running(mode).and_then(|set| set.config_file().zip(set.config_map.as_ref()));
    let Some(((key, text), map)) = second else {
        anyhow::bail!("no ConfigMap names {mode} mode, which the nodes run")
    };
    let document = |text: &str| ProxyConfig::document(text.as_bytes());
    let (own, running) = (document(&translate(stock, mode)?.text)?, document(text)?);
    let original = annotation(map, ORIGINAL_ANNOTATION).filter(|original| original["schema"] == 1);
    let original = original.and_then(|original| document(original["config"].as_str()?).ok());
    let mut merge = Merge::default();
    let Some(original) = original else {
        merge.of(&running, &own, &running, "");
        let note =
            |path| format!("{path} differs between the ConfigMaps. The value that the nodes run is kept.");
        return Ok(Some(Config {
            key,
            text: text.to_owned(),
            notes: merge.taken.iter().map(note).collect(),
        }));
    };
    let merged = merge.of(&original, &own, &running, "");
    ensure!(
        merge.conflicts.is_empty(),
        "both ConfigMaps have changed during the split, each in its own way, in {}: make them agree",
        merge.conflicts.join(", ")
    );
    let note = |path| {
        format!(
            "{path} was changed in ConfigMap kube-proxy during the split. That is kept, and takes effect now."
        )
    };
    let text = if merge.taken.is_empty() { text.to_owned() } else { yaml(&merged) };
    Ok(Some(Config { key, text, notes: merge.taken.iter().map(note).collect() }))
}

/// The stock DaemonSet for every node again. Under `OnDelete` that restarts nothing.
pub fn taking_every_node(stock: &ProxyDaemonSet) -> Value {
    let mut set = stock.unsplit();
    set["spec"]["updateStrategy"] = json!({ "type": "OnDelete" });
    set
}

/// The stock DaemonSet with its update strategy from before the split, and no mark of ours.
pub fn as_before(mut set: Value, second_map: Option<&Value>) -> Value {
    let saved = second_map.and_then(|map| annotation(map, STRATEGY_ANNOTATION));
    set["spec"]["updateStrategy"] =
        saved.filter(Value::is_object).unwrap_or(json!({ "type": "RollingUpdate" }));
    set["metadata"]["annotations"].as_object_mut().map(|annotations| annotations.remove(Split::FINALIZING));
    set
}

fn annotation(object: &Value, key: &str) -> Option<Value> {
    serde_json::from_str(object["metadata"]["annotations"][key].as_str()?).ok()
}

/// The paths of settings.
#[derive(Default)]
struct Merge {
    /// From the stock configuration.
    taken: Vec<String>,
    conflicts: Vec<String>,
}

impl Merge {
    fn of(&mut self, original: &Value, stock: &Value, second: &Value, path: &str) -> Value {
        if stock == original || stock == second {
            return second.clone();
        }
        if let (Value::Object(stocks), Value::Object(seconds)) = (stock, second) {
            let fields = BTreeSet::from_iter(stocks.keys().chain(seconds.keys())).into_iter().map(|name| {
                let path = format!("{path}{}{name}", if path.is_empty() { "" } else { "." });
                (name.clone(), self.of(&original[name], &stock[name], &second[name], &path))
            });
            return Value::Object(
                fields.filter(|(name, value)| !value.is_null() || second.get(name) == Some(value)).collect(),
            );
        }
        if second == original { &mut self.taken } else { &mut self.conflicts }.push(path.to_owned());
        stock.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_either_config_map_is_kept_and_a_change_to_both_is_a_conflict() {
        let original = json!({"a": 1, "b": {"c": 1, "d": 1}, "gone": 1, "e": 1});
        let stock = json!({"a": 1, "b": {"c": 2, "d": 1}, "new": 1, "e": 2});
        let second = json!({"a": 3, "b": {"c": 1, "d": 3}, "gone": 1, "e": 3});
        let mut merge = Merge::default();
        let merged = merge.of(&original, &stock, &second, "");
        assert_eq!(merged, json!({"a": 3, "b": {"c": 2, "d": 3}, "new": 1, "e": 2}));
        assert_eq!((merge.taken.join(" "), merge.conflicts.join(" ")), ("b.c gone new".into(), "e".into()));
    }
}
