//! Finds and merges kubeconfig files as kubectl does, within a limit.

use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use kube::config::{Kubeconfig, KubeconfigError};

use crate::Error;

/// Room for 2,000 clusters with their certificates.
const LARGEST_FILE: u64 = 16 << 20;

/// A pipe can be read only once. A file is read anew, as its token may have been replaced.
static PIPED: Mutex<BTreeMap<PathBuf, Kubeconfig>> = Mutex::new(BTreeMap::new());

/// `given`, or else the files of `KUBECONFIG`, or else the home directory's.
pub fn read_kubeconfig(given: Option<&Path>) -> Result<Kubeconfig, Error> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let mut paths: Vec<_> = match given {
        Some(path) => vec![path.to_owned()],
        None => env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect(),
    };
    if paths.is_empty() {
        paths.push(
            env::home_dir()
                .ok_or_else(|| Error::Kubeconfig("there is no home directory".into()))?
                .join(".kube/config"),
        );
    }
    // A list may name files that do not exist.
    if paths.iter().any(|path| path.exists()) {
        paths.retain(|path| path.exists());
    }
    let mut piped = PIPED.lock().unwrap_or_else(PoisonError::into_inner);
    paths.into_iter().try_fold(Kubeconfig::default(), |merged, path| {
        let next = piped.get(&path).cloned().map_or_else(|| load(&path), Ok);
        let next = next.map_err(|cause| Error::Kubeconfig(format!("{}: {cause}", path.display())))?;
        if !path.is_file() {
            piped.insert(path, next.clone());
        }
        merged.merge(next).map_err(|cause| Error::Kubeconfig(cause.to_string()))
    })
}

fn load(path: &Path) -> io::Result<Kubeconfig> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is larger than 16 MiB"));
    }
    // kube would panic.
    let is_utf16 = matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    if is_utf16 && !bytes.len().is_multiple_of(2) {
        return Err(io::Error::other("it is UTF-16, and ends in half a character"));
    }
    let parsed = match path.is_file() {
        // This resolves the relative paths in it.
        true => Kubeconfig::read_from(path),
        false => Kubeconfig::from_yaml(&io::read_to_string(&bytes[..])?),
    };
    parsed.map_err(|error| match error {
        // The lines around a mistake may hold a token or a key.
        KubeconfigError::Parse(error) => io::Error::other(error.without_snippet().to_string()),
        KubeconfigError::ReadConfig(cause, _) => cause,
        other => io::Error::other(other),
    })
}
