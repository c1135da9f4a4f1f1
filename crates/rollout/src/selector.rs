use std::collections::BTreeMap;

use serde::Deserialize;

/// A Kubernetes label selector. An empty one selects everything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        let is_met = |Requirement { key, operator, values }: &Requirement| {
            let is_in = labels.get(key).is_some_and(|value| values.contains(value));
            match operator {
                Operator::In => is_in,
                Operator::NotIn => !is_in,
                Operator::Exists => labels.contains_key(key),
                Operator::DoesNotExist => !labels.contains_key(key),
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(is_met)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_selects_as_kubernetes_does() {
        let labels = BTreeMap::from([("pool".to_owned(), "a".to_owned())]);
        let rule = |key, operator| json!({"matchExpressions": [{"key": key, "operator": operator, "values": ["a"]}]});
        for (selector, selects) in [
            (json!({}), true),
            (json!({"matchLabels": {"pool": "a", "zone": "z"}}), false),
            (rule("pool", "In"), true),
            (rule("pool", "NotIn"), false),
            (rule("zone", "NotIn"), true),
            (rule("zone", "Exists"), false),
            (rule("zone", "DoesNotExist"), true),
        ] {
            assert_eq!(Selector::deserialize(&selector).unwrap().selects(&labels), selects, "{selector}");
        }
    }
}
