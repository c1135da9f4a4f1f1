//! Files of the host, where a missing one is no error.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read as _},
    path::{Path, PathBuf},
};

use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{clipped, first_document};
use serde_json::Value;

use super::{Read, Unreadable};

const MOST_ENTRIES: usize = 1000;
/// The saved rules of 10,000 Services take 30 MB.
const LARGEST_DUMP: u64 = 256 << 20;
const LONGEST_LINE: u64 = 64 << 10;

pub(super) fn unreadable(path: &Path, cause: impl Display) -> Unreadable {
    let cause = clipped(cause.to_string().lines().next().unwrap_or_default(), 200);
    Unreadable::File { path: path.to_owned(), cause }
}

fn if_present<T>(path: &Path, result: io::Result<T>) -> Read<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some).map_err(|error| unreadable(path, error)),
    }
}

/// Where we reach a path that is absolute in `root`, and free of symlinks.
pub(super) fn outside(root: &ProcessView, path: &Path) -> PathBuf {
    root.root().join(path.strip_prefix("/").unwrap_or(path))
}

pub(super) fn is_file(root: &ProcessView, path: &Path) -> bool {
    root.resolve(path).is_ok_and(|found| outside(root, &found.path).is_file())
}

/// Sorted by name.
pub(super) fn list(root: &ProcessView, directory: impl AsRef<Path>) -> Read<Vec<PathBuf>> {
    let directory = directory.as_ref();
    let names = if_present(directory, root.list(directory))?.unwrap_or_default();
    if names.len() > MOST_ENTRIES {
        return Err(unreadable(directory, format!("it has more than {MOST_ENTRIES} entries")));
    }
    Ok(names.into_iter().map(|name| directory.join(name)).collect())
}

/// Whether a name leads to something that holds no text, such as a directory or `/dev/null`.
pub(super) fn is_special(root: &ProcessView, path: &Path) -> bool {
    root.resolve(path).is_ok_and(|found| !outside(root, &found.path).is_file())
}

pub(super) fn text(root: &ProcessView, path: &Path) -> Read<Option<String>> {
    if is_special(root, path) {
        return Ok(None);
    }
    let file = if_present(path, root.read(path))?;
    let text = file.as_ref().map(|(bytes, _)| String::from_utf8_lossy(bytes));
    Ok(text.map(|text| text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")))
}

/// For a file that may be too large to hold. A longer line than any rule comes in pieces.
pub(super) fn lines(root: &ProcessView, path: &Path) -> Read<impl Iterator<Item = Read<String>>> {
    let found = if_present(path, root.resolve(path))?.map(|found| outside(root, &found.path));
    let file = if_present(path, found.filter(|found| found.is_file()).map(File::open).transpose())?.flatten();
    if file.as_ref().is_some_and(|file| file.metadata().is_ok_and(|metadata| metadata.len() > LARGEST_DUMP)) {
        return Err(unreadable(path, "it is larger than 256 MiB"));
    }
    let mut reader = file.map(|file| BufReader::new(file.take(LARGEST_DUMP)));
    Ok(std::iter::from_fn(move || {
        let mut line = Vec::new();
        match reader.as_mut()?.take(LONGEST_LINE).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(_) => Some(Ok(String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').to_owned())),
            Err(error) => Some(Err(unreadable(path, error))),
        }
    }))
}

/// The first document of a YAML or JSON file.
pub(super) fn document(root: &ProcessView, path: &Path) -> Read<Option<Value>> {
    let Some((bytes, _)) = if_present(path, root.read(path))? else { return Ok(None) };
    let first = first_document(&bytes).map_err(|error| unreadable(path, error))?;
    first.ok_or_else(|| unreadable(path, "it is empty")).map(Some)
}

pub(super) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found == *wanted))
}
