//! Admission webhooks that could stop an upgrade: those without a ready endpoint, or that fail closed.

use std::collections::BTreeSet;

use proxyshift_cluster::{Error, Rest};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    check::{Conclusion, State},
    endpoints,
    objects::Metadata,
    pools::tally,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Configuration {
    metadata: Metadata,
    webhooks: Vec<Webhook>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Webhook {
    name: String,
    failure_policy: String,
    rules: Vec<IgnoredAny>,
    client_config: ClientConfig,
}

#[derive(Default, Deserialize)]
struct ClientConfig {
    service: Option<Metadata>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reachability {
    Ready,
    Missing,
    /// A URL or an ExternalName Service. Nothing is sent to it.
    Outside,
}

pub async fn check(api: &Rest) -> Result<Conclusion, Error> {
    let mut hooks = Vec::new();
    for (action, kind) in [
        ("list MutatingWebhookConfigurations", "mutating"),
        ("list ValidatingWebhookConfigurations", "validating"),
    ] {
        let take = |Configuration { metadata, webhooks }| {
            // One without rules is never called.
            hooks.extend(webhooks.into_iter().filter(|hook| !hook.rules.is_empty()).map(|hook| {
                let service = hook.client_config.service.map(|service| service.path());
                (format!("{kind} {}/{}", metadata.name, hook.name), hook.failure_policy != "Ignore", service)
            }));
        };
        let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
        api.each(action, &path, "", take).await?;
    }
    let services = BTreeSet::from_iter(hooks.iter().filter_map(|(.., service)| service.as_deref()));
    let ready = endpoints::ready(api, &services).await?;
    let outside = if ready.len() < services.len() { external_names(api).await? } else { BTreeSet::new() };
    let backend = |service: Option<String>| match service.filter(|service| !outside.contains(service)) {
        Some(service) if ready.contains_key(&service) => Reachability::Ready,
        Some(_) => Reachability::Missing,
        None => Reachability::Outside,
    };
    Ok(judge(&Vec::from_iter(
        hooks.into_iter().map(|(name, closed, service)| (name, closed, backend(service))),
    )))
}

async fn external_names(api: &Rest) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Service {
        metadata: Metadata,
        spec: Spec,
    }
    #[derive(Deserialize)]
    struct Spec {
        #[serde(rename = "externalName")]
        external_name: Option<IgnoredAny>,
    }
    let mut names = BTreeSet::new();
    let take = |service: Service| names.extend(service.spec.external_name.map(|_| service.metadata.path()));
    api.each("list Services", "/api/v1/services", "", take).await?;
    Ok(names)
}

/// Each webhook's name, whether it fails closed, and its backend.
fn judge(hooks: &[(String, bool, Reachability)]) -> Conclusion {
    let missing = hooks.iter().filter(|hook| hook.2 == Reachability::Missing).count();
    let closed = hooks.iter().filter(|hook| hook.1).count();
    if missing + closed == 0 {
        return Conclusion::new(
            State::Ok,
            format!("0 of {} fail closed or lack a ready endpoint", hooks.len()),
        );
    }
    let counts = tally([(missing, "without a ready endpoint"), (closed, "failing closed")]);
    let groups = [
        (
            "refusing",
            "No ready endpoint, and fail closed: they refuse requests now",
            true,
            Reachability::Missing,
        ),
        ("no-backend", "No ready endpoint, and fail open: they are skipped", false, Reachability::Missing),
        (
            "fail-closed",
            "Fail closed: they refuse requests whenever their Service is dark",
            true,
            Reachability::Ready,
        ),
        (
            "fail-closed-outside",
            "Fail closed, with an endpoint elsewhere that was not checked",
            true,
            Reachability::Outside,
        ),
    ];
    let answer = Conclusion::new(State::Attention, format!("{counts}, of {} in all", hooks.len()));
    groups.into_iter().fold(answer, |answer, (id, what, closed, backend)| {
        let members = hooks.iter().filter(|hook| (hook.1, hook.2) == (closed, backend));
        answer.group(id, what, members.map(|hook| hook.0.clone()))
    })
}

#[cfg(test)]
mod tests {
    use super::{Reachability::*, *};

    #[test]
    fn a_webhook_is_judged_by_its_policy_and_its_backend() {
        for (closed, backend, outline) in [
            (true, Missing, "refusing: a"),
            (false, Missing, "no-backend: a"),
            (true, Ready, "fail-closed: a"),
            (true, Outside, "fail-closed-outside: a"),
            (false, Ready, ""),
            (false, Outside, ""),
        ] {
            let answer = judge(&[("a".into(), closed, backend)]);
            assert_eq!((&*answer.outline(), answer.status == State::Ok), (outline, outline.is_empty()));
        }
    }
}
