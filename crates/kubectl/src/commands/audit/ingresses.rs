//! How much of Ingress-NGINX's own dialect a cluster uses.

use std::{cmp::Reverse, collections::BTreeMap};

use proxyshift_cluster::{Error, Rest};
use proxyshift_model::counted;
use serde::Deserialize;

use super::{
    check::{Conclusion, State},
    objects::Metadata,
};

const PREFIX: &str = "nginx.ingress.kubernetes.io/";

#[derive(Deserialize)]
struct Ingress {
    metadata: Metadata,
}

#[derive(Default)]
struct Usage {
    ingresses: usize,
    annotated: usize,
    counts: BTreeMap<String, usize>,
    with_snippets: Vec<String>,
}

pub async fn check(api: &Rest) -> Result<Conclusion, Error> {
    let mut usage = Usage::default();
    api.each("list Ingresses", "/apis/networking.k8s.io/v1/ingresses", "", |ingress| usage.take(ingress))
        .await?;
    Ok(usage.answer())
}

/// Raw NGINX configuration, which no tool translates.
fn is_snippet(key: &str) -> bool {
    key.ends_with("-snippet")
}

impl Usage {
    fn take(&mut self, Ingress { metadata }: Ingress) {
        let keys = Vec::from_iter(metadata.annotations.keys().filter_map(|key| key.strip_prefix(PREFIX)));
        self.ingresses += 1;
        self.annotated += usize::from(!keys.is_empty());
        self.with_snippets.extend(keys.iter().any(|key| is_snippet(key)).then(|| metadata.path()));
        keys.into_iter().for_each(|key| *self.counts.entry(key.to_owned()).or_default() += 1);
    }

    fn answer(self) -> Conclusion {
        let summary =
            format!("its annotations are on {} of {}", self.annotated, counted(self.ingresses, "Ingress"));
        if self.annotated == 0 {
            return Conclusion::new(State::Ok, summary);
        }
        let mut counts = Vec::from_iter(self.counts);
        counts.sort_by_key(|(_, count)| Reverse(*count));
        let lines = |snippets: bool| {
            let chosen = counts.iter().filter(move |(key, _)| is_snippet(key) == snippets);
            chosen.map(|(key, count)| format!("{key} ({count})"))
        };
        Conclusion::new(State::Attention, format!("{summary}, {} with snippets", self.with_snippets.len()))
            .group("snippets", "Snippets, to be rewritten by hand", lines(true))
            .group("with-snippets", "Ingresses with snippets", self.with_snippets)
            .group("annotations", "Other annotations", lines(false))
            .advice("ingress2gateway rewrites Ingresses for the Gateway API.")
    }
}

#[cfg(test)]
mod tests {
    use super::{super::objects::parsed, *};

    #[test]
    fn annotations_are_counted_with_snippets_apart() {
        let mut usage = Usage::default();
        for (name, annotations) in [
            ("a", format!("{PREFIX}ssl-redirect: x, {PREFIX}server-snippet: x, {PREFIX}auth-url: x")),
            ("b", format!("{PREFIX}ssl-redirect: x")),
            ("c", "nginx.org/server-snippet: x".to_owned()),
        ] {
            usage.take(parsed(&format!(
                "metadata: {{namespace: web, name: {name}, annotations: {{{annotations}}}}}"
            )));
        }
        let answer = usage.answer();
        assert_eq!(answer.summary, "its annotations are on 2 of 3 Ingresses, 1 with snippets");
        let expected =
            "snippets: server-snippet (1); with-snippets: web/a; annotations: ssl-redirect (2), auth-url (1)";
        assert_eq!(answer.outline(), expected);
    }
}
