use std::path::Path;

use proxyshift_model::Flags;
use serde_json::Value;

use super::{FailoverAddress, address};

/// None, unless the pod is kube-vip. An address given as a DNS name is left out.
pub(super) fn addresses(file: &Path, pod: &Value) -> Vec<FailoverAddress> {
    let mut found = Vec::new();
    for container in items(&pod["spec"]["containers"]) {
        if !["name", "image"]
            .iter()
            .any(|key| container[key].as_str().is_some_and(|it| it.contains("kube-vip")))
        {
            continue;
        }
        let words = items(&container["command"]).chain(items(&container["args"]));
        let flags = Flags::parse(&Vec::from_iter(words.filter_map(Value::as_str)));
        let setting = |variable: &str, flag: &str| {
            let given = items(&container["env"]).rfind(|given| given["name"] == variable);
            given.and_then(|given| given["value"].as_str()).filter(|it| !it.is_empty()).or(flags.value(flag))
        };
        let link = setting("vip_interface", "interface");
        let lists = [setting("address", "address"), setting("vip_address", "vip")].into_iter().flatten();
        found.extend(
            lists.flat_map(|list| list.split(',')).filter_map(address).map(|address| FailoverAddress {
                address,
                link: link.map(str::to_owned),
                file: file.into(),
            }),
        );
    }
    found
}

fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_comes_from_the_environment_or_a_flag() {
        for (container, expected) in [
            (
                "name: kube-vip, env: [{name: address, value: '10.0.0.1,fd00::1'}, {name: vip_interface, value: e}]",
                "10.0.0.1 e, fd00::1 e",
            ),
            ("image: 'r/kube-vip:v1', env: [{name: vip_address, value: 10.0.0.1}]", "10.0.0.1 -"),
            ("name: kube-vip, args: [manager, --address, 10.0.0.1, --interface=e]", "10.0.0.1 e"),
            ("name: kube-vip, env: [{name: address, value: api.example}]", ""),
            ("name: web, env: [{name: address, value: 10.0.0.1}]", ""),
        ] {
            let pod = serde_saphyr::from_str(&format!("spec: {{containers: [{{{container}}}]}}")).unwrap();
            let found = addresses(Path::new("/p"), &pod).into_iter();
            let found = found.map(|it| format!("{} {}", it.address, it.link.as_deref().unwrap_or("-")));
            assert_eq!(found.collect::<Vec<_>>().join(", "), expected, "{container}");
        }
    }
}
