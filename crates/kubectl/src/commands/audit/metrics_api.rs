//! Which versions of `metrics.k8s.io` are served. `v1` came with 1.37.

use proxyshift_cluster::{Error, Rest, items};
use serde_json::Value;

use super::check::{Conclusion, State};

pub async fn check(api: &Rest) -> Result<Conclusion, Error> {
    let mut found = Vec::new();
    let keep =
        |service: Value| found.extend((service["spec"]["group"] == "metrics.k8s.io").then_some(service));
    api.each("list APIServices", "/apis/apiregistration.k8s.io/v1/apiservices", "", keep).await?;
    Ok(judge(&found))
}

fn judge(services: &[Value]) -> Conclusion {
    let (mut served, mut down) = (Vec::new(), Vec::new());
    for service in services {
        let version = service["spec"]["version"].as_str().unwrap_or_default();
        let available =
            items(&service["status"]["conditions"]).find(|condition| condition["type"] == "Available");
        match available.unwrap_or(&Value::Null) {
            condition if condition["status"] == "True" => served.push(version),
            condition => {
                down.push(format!("{version} ({})", condition["reason"].as_str().unwrap_or("no status")))
            }
        }
    }
    let summary = match &*served {
        [] if down.is_empty() => "not installed".to_owned(),
        [] => "registered, but no version is served".to_owned(),
        ["v1beta1"] => "serves v1beta1 only, which 1.37 still supports beside the new v1".to_owned(),
        versions => format!("serves {}", versions.join(" and ")),
    };
    match down.is_empty() {
        true => Conclusion::new(State::Ok, summary),
        false => Conclusion::new(State::Attention, summary)
            .group("unavailable", "Not available", down)
            .advice("Autoscalers and kubectl top depend on it."),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_version_is_served_only_while_it_is_available() {
        for (versions, status, summary) in [
            (&[][..], State::Ok, "not installed"),
            (&[("v1beta1", "True")], State::Ok, "serves v1beta1 only"),
            (&[("v1", "True"), ("v1beta1", "True")], State::Ok, "serves v1 and v1beta1"),
            (&[("v1", "False"), ("v1beta1", "True")], State::Attention, "serves v1beta1 only"),
            (&[("v1beta1", "False")], State::Attention, "registered, but"),
        ] {
            let answer = judge(&Vec::from_iter(versions.iter().map(|(version, status)| {
                json!({"spec": {"version": version}, "status": {"conditions": [{"type": "Available", "status": status}]}})
            })));
            assert!(answer.status == status && answer.summary.starts_with(summary), "{answer:?}");
        }
    }
}
