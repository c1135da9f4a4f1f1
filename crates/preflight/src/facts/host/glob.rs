//! The files that an `include` names.

use std::path::{Path, PathBuf};

use proxyshift_kube_proxy::ProcessView;

use super::{Read, files};

/// So many files are followed from one configuration.
pub(super) const MOST_FILES: usize = 200;

pub(super) fn too_many(path: &Path) -> super::Unreadable {
    files::unreadable(path, format!("more than {MOST_FILES} files are included"))
}

/// Knows `*`, `?` and `[...]`, in any part of the path. A name without them need not exist.
pub(super) fn expand(root: &ProcessView, pattern: &Path) -> Read<Vec<PathBuf>> {
    let mut found = vec![PathBuf::from("/")];
    for part in pattern {
        let wanted = part.as_encoded_bytes();
        if !wanted.iter().any(|byte| b"*?[".contains(byte)) {
            found.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let is_wanted = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            name.starts_with(b".") == wanted.starts_with(b".") && fits(wanted, name)
        };
        for directory in std::mem::take(&mut found) {
            found.extend(files::list(root, directory)?.into_iter().filter(is_wanted));
            if found.len() > MOST_FILES {
                return Err(too_many(pattern));
            }
        }
    }
    Ok(found)
}

/// Goes back only to the last `*`, so no pattern takes long.
pub(super) fn fits(mut pattern: &[u8], mut name: &[u8]) -> bool {
    let mut last_star = None;
    loop {
        if let [b'*', rest @ ..] = pattern {
            (pattern, last_star) = (rest, Some((rest, name)));
        } else if let Some(rest) = name.first().and_then(|&byte| take(pattern, byte)) {
            (pattern, name) = (rest, &name[1..]);
        } else if name.is_empty() {
            return pattern.is_empty();
        } else if let Some((rest, [_, later @ ..])) = last_star {
            (pattern, name, last_star) = (rest, later, Some((rest, later)));
        } else {
            return false;
        }
    }
}

/// The rest of the pattern, if its start stands for `byte`.
fn take(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (&first, rest) = pattern.split_first()?;
    let end = if first == b'[' { rest.iter().position(|&found| found == b']') } else { None };
    let Some(end) = end else { return (first == b'?' || first == byte).then_some(rest) };
    let (negated, class) = match &rest[..end] {
        [b'!' | b'^', class @ ..] => (true, class),
        class => (false, class),
    };
    let in_range = class.windows(3).any(|range| range[1] == b'-' && (range[0]..=range[2]).contains(&byte));
    ((in_range || class.contains(&byte)) != negated).then(|| &rest[end + 1..])
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_mean_what_they_do_in_a_shell() {
        for (pattern, name, expected) in [
            ("*.conf", "a.conf.conf", true),
            ("*.conf", "a.conf.old", false),
            ("a*a", "a", false),
            ("*-*.?ft", "10-a.nft", true),
            ("[0-9][!a]*", "5b", true),
            ("[0-9][!a]*", "5a", false),
            ("[a", "[a", true),
            (&"*a".repeat(50), &format!("{}b", "a".repeat(200)), false),
        ] {
            assert_eq!(super::fits(pattern.as_bytes(), name.as_bytes()), expected, "{pattern} {name}");
        }
    }
}
