//! The host's systemd services.

use std::path::Path;

use proxyshift_kube_proxy::ProcessView;

use super::{Read, files};

const DIRECTORIES: [&str; 3] = ["/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];

/// A unit's text, followed by that of its drop-in files.
#[derive(Default)]
pub(super) struct Unit {
    text: String,
    /// It is enabled or running.
    pub is_wanted: bool,
}

impl Unit {
    /// `None` if it is not installed.
    pub fn read(root: &ProcessView, name: &str) -> Read<Option<Unit>> {
        let mut paths = DIRECTORIES.iter().map(|directory| Path::new(directory).join(name));
        let Some(path) = paths.find(|path| root.resolve(path).is_ok()) else { return Ok(None) };
        let mut drop_ins = files::list(root, format!("{}/{name}.d", DIRECTORIES[0]))?;
        drop_ins.retain(|path| files::has_extension(path, &["conf"]));
        let texts = [path]
            .into_iter()
            .chain(drop_ins)
            .map(|path| Ok(files::text(root, &path)?.unwrap_or_default() + "\n"));
        Ok(Some(Unit { text: texts.collect::<Read<String>>()?, is_wanted: is_wanted(root, name)? }))
    }

    /// Last first. An empty assignment drops those before it.
    pub fn commands(&self, key: &str) -> Vec<&str> {
        let settings = self.text.lines().rev().filter_map(|line| line.split_once('='));
        let values = settings.filter(|(name, _)| name.trim() == key).map(|(_, value)| value.trim());
        values.take_while(|value| !value.is_empty()).collect()
    }
}

fn is_wanted(root: &ProcessView, name: &str) -> Read<bool> {
    // These are symlinks, which need not lead anywhere.
    let holds = |directory: &Path, name: &str| {
        root.list(directory).is_ok_and(|names| names.iter().any(|found| found == name))
    };
    let targets = files::list(root, DIRECTORIES[0])?;
    Ok(targets.iter().any(|path| files::has_extension(path, &["wants", "requires"]) && holds(path, name))
        || holds(Path::new("/run/systemd/units"), &format!("invocation:{name}")))
}
