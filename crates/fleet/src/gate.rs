//! Asks Prometheus whether nodes may start.

use std::time::Duration;

use kube::{Client, Config};
use proxyshift_cluster::{Rest, items};
use proxyshift_rollout::Gate;
use serde_json::Value;

const LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Closed {
    #[error("The gate's URL cannot be used: {0}.")]
    Url(String),
    #[error("The gate has no answer: {0}.")]
    Unanswered(String),
    #[error("The gate's query has no data.")]
    NoData,
    #[error("The gate's query gives 0, or no number, for {0}.")]
    False(String),
}

/// No credentials of the cluster's go with the query.
pub async fn ask(gate: &Gate) -> Result<(), Closed> {
    let url =
        gate.url.trim().trim_end_matches('/').parse().map_err(|error| Closed::Url(format!("{error}")))?;
    let client = Client::try_from(Config::new(url)).map_err(|error| Closed::Url(error.to_string()))?;
    let query = form_urlencoded::Serializer::new(String::new()).append_pair("query", &gate.query).finish();
    let answer = Rest::new(client, LIMIT).text("query Prometheus", &format!("/api/v1/query?{query}")).await;
    let text = answer.map_err(|error| Closed::Unanswered(error.to_string()))?;
    judge(&serde_json::from_str(&text).map_err(|error| Closed::Unanswered(error.to_string()))?)
}

/// Open if there are samples, and each is a number other than 0.
fn judge(answer: &Value) -> Result<(), Closed> {
    let result = &answer["data"]["result"];
    let samples = match answer["data"]["resultType"].as_str() {
        Some("scalar") => vec![(None, result)],
        Some("vector") => items(result).map(|sample| (Some(&sample["metric"]), &sample["value"])).collect(),
        _ => return Err(Closed::Unanswered("it is no instant vector or scalar".into())),
    };
    let is_true = |value: &Value| {
        value[1].as_str().and_then(|text| text.parse::<f64>().ok()).is_some_and(|n| n.abs() > 0.0)
    };
    // The least, since Prometheus gives them in no order, and each new message costs a write.
    let failing = samples.iter().filter(|(_, value)| !is_true(value));
    match failing.map(|(labels, _)| labels.map_or("{}".to_owned(), Value::to_string)).min() {
        Some(labels) => Err(Closed::False(labels)),
        None => samples.first().map(drop).ok_or(Closed::NoData),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_data_that_all_holds_opens_the_gate() {
        let vector = |values: &[&str]| {
            let samples =
                Vec::from_iter(values.iter().map(|value| json!({"metric": {}, "value": [0, value]})));
            json!({"data": {"resultType": "vector", "result": samples}})
        };
        for (answer, is_open) in [
            (vector(&["1", "0.5"]), true),
            (vector(&["1", "0"]), false),
            (vector(&["NaN"]), false),
            (vector(&[]), false),
            (json!({"data": {"resultType": "scalar", "result": [0, "1"]}}), true),
            (json!({"data": {"resultType": "matrix", "result": [{}]}}), false),
            (json!({"status": "error"}), false),
        ] {
            assert_eq!(judge(&answer).is_ok(), is_open, "{answer}");
        }
    }
}
