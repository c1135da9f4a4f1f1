/// The manual's own pages, in which each finding has a section headed by its id.
const PAGES: [&str; 3] = [
    include_str!("../../../docs/findings/kube-proxy.md"),
    include_str!("../../../docs/findings/host.md"),
    include_str!("../../../docs/findings/rules.md"),
];

/// Why a finding exists, what it looks at, and when it blocks.
pub fn explain(id: &str) -> Option<&'static str> {
    let mut sections =
        PAGES.iter().flat_map(|page| page.split("\n## ")).filter_map(|section| section.split_once('\n'));
    sections.find_map(|(heading, text)| (heading.trim() == id).then(|| text.trim()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_finding_is_explained() {
        for id in crate::ids() {
            assert!(super::explain(id).is_some_and(|text| text.len() > 100), "{id}");
        }
    }
}
