//! The scheduling rules that give each node exactly one of the two DaemonSets' pods.

use proxyshift_model::{Mode, keys::KUBE_PROXY_LABEL};
use serde_json::{Value, json};

use super::{ProxyDaemonSet, Split};
use crate::items;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

impl ProxyDaemonSet {
    /// The stock DaemonSet, leaving the nodes of `mode` to the second. Under `OnDelete` that restarts nothing.
    pub fn without(&self, mode: Mode) -> Value {
        let mut object = self.unsplit();
        object["spec"]["updateStrategy"] = json!({ "type": "OnDelete" });
        let affinity = &mut object["spec"]["template"]["spec"]["affinity"];
        let terms = &mut affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"];
        if items(terms).next().is_none() {
            *terms = json!([{}]);
        }
        // Terms are alternatives, so each needs it.
        for term in terms.as_array_mut().into_iter().flatten() {
            push(&mut term["matchExpressions"], exclusion(mode));
        }
        push(&mut affinity["podAntiAffinity"][REQUIRED], self.anti_affinity());
        object
    }

    /// A copy of the stock DaemonSet for the nodes of `mode`. It keeps the stock labels, so that the
    /// stock one can adopt its pods in the end.
    pub fn second_for(&self, mode: Mode) -> Value {
        let (name, mut spec) = (Split::second_name(mode), self.unsplit()["spec"].take());
        spec["updateStrategy"] = json!({ "type": "OnDelete" });
        spec["selector"]["matchLabels"][KUBE_PROXY_LABEL] = json!(mode);
        spec["template"]["metadata"]["labels"][KUBE_PROXY_LABEL] = json!(mode);
        let pod = &mut spec["template"]["spec"];
        pod["nodeSelector"][KUBE_PROXY_LABEL] = json!(mode);
        push(&mut pod["affinity"]["podAntiAffinity"][REQUIRED], self.anti_affinity());
        if let Some(source) = self.config_source() {
            pod["volumes"][source.volume]["configMap"]["name"] = json!(name);
        }
        let metadata =
            json!({ "name": name, "namespace": "kube-system", "labels": { KUBE_PROXY_LABEL: mode } });
        json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec })
    }

    /// The stock DaemonSet with its own scheduling rules only. The update strategy stays.
    pub fn unsplit(&self) -> Value {
        let mut object = self.object.clone();
        if !self.is_split() {
            return object;
        }
        let pod = &mut object["spec"]["template"]["spec"];
        let ours = self.anti_affinity();
        remove(&mut pod["affinity"], &|item| item["key"] == KUBE_PROXY_LABEL || *item == ours);
        if let Some(fields) = pod.as_object_mut().filter(|fields| fields["affinity"] == json!({})) {
            fields.remove("affinity");
        }
        object
    }

    /// Whether the stock DaemonSet has an exclusion of ours.
    pub fn is_split(&self) -> bool {
        self.terms()
            .flat_map(|term| items(&term["matchExpressions"]))
            .any(|rule| rule["key"] == KUBE_PROXY_LABEL)
    }

    pub(super) fn leaves_out(&self, mode: Mode) -> bool {
        let excludes = |term: &Value| items(&term["matchExpressions"]).any(|rule| *rule == exclusion(mode));
        self.is_split() && self.terms().all(excludes) && self.repels_the_other()
    }

    pub(super) fn takes_only(&self, mode: Mode) -> bool {
        self.pod()["nodeSelector"][KUBE_PROXY_LABEL] == mode.as_str() && self.repels_the_other()
    }

    fn repels_the_other(&self) -> bool {
        items(&self.pod()["affinity"]["podAntiAffinity"][REQUIRED]).any(|term| *term == self.anti_affinity())
    }

    fn terms(&self) -> impl Iterator<Item = &Value> {
        items(&self.pod()["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"])
    }

    /// Against the pods of both DaemonSets.
    fn anti_affinity(&self) -> Value {
        let mut selector = self.object["spec"]["selector"].clone();
        selector["matchLabels"].as_object_mut().map(|labels| labels.remove(KUBE_PROXY_LABEL));
        json!({ "labelSelector": selector, "topologyKey": "kubernetes.io/hostname" })
    }
}

fn exclusion(mode: Mode) -> Value {
    json!({ "key": KUBE_PROXY_LABEL, "operator": "NotIn", "values": [mode] })
}

fn push(array: &mut Value, item: Value) {
    if !items(array).any(|present| *present == item) {
        *array = items(array).cloned().chain([item]).collect();
    }
}

/// Takes the chosen items out of every list, with whatever they leave empty. Says if `value` was emptied.
fn remove(value: &mut Value, is_chosen: &dyn Fn(&Value) -> bool) -> bool {
    let (before, after) = match value {
        Value::Array(list) => (list.len(), {
            list.retain_mut(|item| !is_chosen(item) && !remove(item, is_chosen));
            list.len()
        }),
        Value::Object(fields) => (fields.len(), {
            fields.retain(|_, field| !remove(field, is_chosen));
            fields.len()
        }),
        _ => return false,
    };
    before > 0 && after == 0
}

#[cfg(test)]
mod tests {
    use super::{super::tests::stock, *};

    #[test]
    fn a_split_is_undone_exactly_and_can_be_made_twice() {
        let arch = |name| json!({"matchExpressions": [{"key": "arch", "operator": "In", "values": [name]}]});
        let anywhere = json!({"labelSelector": {}, "topologyKey": "zone"});
        for affinity in [
            None,
            Some(json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [arch("a"), arch("b")]}}})),
            Some(json!({"podAntiAffinity": {REQUIRED: [anywhere]}})),
        ] {
            let mut original = stock("");
            if let Some(affinity) = affinity {
                original.object["spec"]["template"]["spec"]["affinity"] = affinity;
            }
            let split = ProxyDaemonSet { object: original.without(Mode::Nftables), ..original.clone() };
            assert!(
                split.leaves_out(Mode::Nftables) && !split.leaves_out(Mode::Ipvs) && !original.is_split()
            );
            assert_eq!(split.without(Mode::Nftables), split.object);
            assert_eq!(split.second_for(Mode::Nftables), original.second_for(Mode::Nftables));
            assert_eq!(split.unsplit()["spec"]["template"], original.object["spec"]["template"]);
        }
    }
}
