//! The settings that a process would give kube-proxy if it started now.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::SystemTime,
};

use proxyshift_model::{Flags, ProxyConfig, ProxyProcess, StoredConfig, first_document};
use serde_json::Value;

use crate::{ProcessView, error::Error, process::Program};

const K3S_CONFIG: &str = "/etc/rancher/k3s/config.yaml";

#[derive(Debug)]
pub struct Launch {
    pub stored: StoredConfig,
    /// `--master`, which beats the kubeconfig's server.
    pub master: Option<String>,
    /// The latest change to any file that was read.
    pub changed: SystemTime,
}

/// `None` when the program is told to run no kube-proxy.
pub fn read(program: Program, arguments: &[String], view: &ProcessView) -> Result<Option<Launch>, Error> {
    let mut files = Files { view, changed: SystemTime::UNIX_EPOCH };
    let own = Flags::parse(arguments);
    let (flags, flags_file) = match program {
        Program::KubeProxy => (own, None),
        Program::Kubelite => kubelite_flags(&own, &mut files)?,
        Program::K3s => match k3s_flags(&own, &mut files)? {
            Some(found) => found,
            None => return Ok(None),
        },
    };
    let stored = match flags.value("config").map(Path::new) {
        Some(path) => {
            let bytes = files.read(path)?;
            let mut config = ProxyConfig::from_file(&bytes).map_err(unreadable(path))?;
            config.hostname_override =
                flags.value("hostname-override").map(Into::into).or(config.hostname_override);
            let document = ProxyConfig::document(&bytes).ok();
            StoredConfig { config, file: Some(path.into()), flags: flags.clone(), document }
        }
        None => {
            let config = ProxyConfig::from_flags(&flags).map_err(|error| Error::Flags(error.into()))?;
            StoredConfig { config, file: flags_file, flags: flags.clone(), document: None }
        }
    };
    Ok(Some(Launch { stored, master: flags.value("master").map(Into::into), changed: files.changed }))
}

/// The flags and the file of a kube-proxy process, with none of their settings read.
pub fn as_given(process: &ProxyProcess) -> Option<StoredConfig> {
    let flags = Flags::parse(&procfs::process::Process::new(process.pid).ok()?.cmdline().ok()?);
    let (view, file) = (ProcessView::open(process).ok()?, flags.value("config").map(PathBuf::from));
    let document = match &file {
        Some(path) => Some(first_document(&view.read(path).ok()?.0).ok()?.filter(Value::is_object)?),
        None => None,
    };
    Some(StoredConfig { config: ProxyConfig::default(), file, flags, document })
}

struct Files<'a> {
    view: &'a ProcessView,
    changed: SystemTime,
}

impl Files<'_> {
    fn read(&mut self, path: &Path) -> Result<Vec<u8>, Error> {
        let (bytes, changed) = self.view.read(path).map_err(unreadable(path))?;
        self.changed = self.changed.max(changed);
        Ok(bytes)
    }
}

fn unreadable<E: std::error::Error + Send + Sync + 'static>(path: &Path) -> impl FnOnce(E) -> Error {
    move |error| Error::File(path.into(), error.into())
}

/// MicroK8s keeps the flags in a file, with quotes and `${VARIABLES}`.
fn kubelite_flags(own: &Flags, files: &mut Files) -> Result<(Flags, Option<PathBuf>), Error> {
    let path = Path::new(own.value("proxy-args-file").ok_or(Error::NoArgsFile)?);
    let text = String::from_utf8_lossy(&files.read(path)?).replace(['"', '\'', '\u{feff}'], "");
    let expand = |word: &str| {
        let mut parts = word.split("${");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |done, part| {
            let (name, rest) = part.split_once('}').unwrap_or(("", part));
            done + files.view.variable(name).unwrap_or_default() + rest
        })
    };
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).map(expand).collect();
    Ok((Flags::parse(&words), Some(path.into())))
}

/// k3s reads `config.yaml`, then `config.yaml.d`, then its command line. A later file replaces the list, unless
/// its key ends in `+`; the command line adds to it.
fn k3s_flags(own: &Flags, files: &mut Files) -> Result<Option<(Flags, Option<PathBuf>)>, Error> {
    let named = files.view.variable("K3S_CONFIG_FILE").filter(|path| !path.is_empty());
    let main = named.or(own.values("config").next()).unwrap_or(K3S_CONFIG);
    let drop_ins = PathBuf::from(format!("{main}.d"));
    let names = match files.view.list(&drop_ins) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(unreadable(&drop_ins))?,
    };
    // A file that was deleted shows only in its directory.
    let listed = drop_ins.ancestors().take(2).find_map(|directory| files.view.changed(directory).ok());
    files.changed = listed.map_or(files.changed, |listed| listed.max(files.changed));
    let is_yaml = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
    };
    let main = files.view.resolve(Path::new(main)).is_ok().then(|| PathBuf::from(main));

    let (mut arguments, mut source, mut disabled) = (Vec::new(), None, false);
    for path in main.into_iter().chain(names.iter().map(|name| drop_ins.join(name)).filter(is_yaml)) {
        let document = first_document(&files.read(&path)?).map_err(unreadable(&path))?.unwrap_or_default();
        disabled =
            document.get("disable-kube-proxy").map_or(disabled, |value| value == true || value == "true");
        for (key, replaces) in [("kube-proxy-arg", true), ("kube-proxy-arg+", false)] {
            let Some(value) = document.get(key) else { continue };
            if replaces {
                arguments.clear();
            }
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            arguments.extend(items.iter().filter_map(Value::as_str).map(str::to_owned));
            source = Some(path.clone());
        }
    }
    arguments.extend(own.values("kube-proxy-arg").map(str::to_owned));
    source.take_if(|_| own.value("kube-proxy-arg").is_some());
    Ok((!own.switch("disable-kube-proxy").unwrap_or(disabled)).then(|| (Flags::of_k3s(&arguments), source)))
}

#[cfg(test)]
mod tests {
    use proxyshift_model::Mode;

    use super::*;
    use crate::view::tests::root_with;

    fn stored(program: Program, line: &str, files: &[(&str, &str)]) -> Result<Option<StoredConfig>, Error> {
        let (_root, view) = root_with(files, &[]);
        let arguments: Vec<_> = line.split(' ').map(str::to_owned).collect();
        Ok(read(program, &arguments, &view)?.map(|launch| launch.stored))
    }

    #[test]
    fn a_config_file_replaces_the_flags() {
        let line = "kube-proxy --proxy-mode=ipvs --config /c";
        let found =
            stored(Program::KubeProxy, line, &[("c", "kind: KubeProxyConfiguration")]).unwrap().unwrap();
        assert_eq!(
            (found.config.mode, found.file, found.document.is_none()),
            (None, Some("/c".into()), false)
        );
        assert!(
            stored(Program::KubeProxy, line, &[])
                .unwrap_err()
                .to_string()
                .starts_with("cannot read /c: No such file")
        );
    }

    #[test]
    fn k3s_merges_its_files_and_its_command_line_wins() {
        let files = [
            ("etc/rancher/k3s/config.yaml", "kube-proxy-arg:\r\n- proxy-mode=ipvs\r\n"),
            ("etc/rancher/k3s/config.yaml.d/1.YAML", "kube-proxy-arg+: --ipvs-strict-arp"),
            ("etc/rancher/k3s/config.yaml.d/2.yaml", "# nothing yet\n"),
            ("etc/rancher/k3s/config.yaml.d/3.bak", "disable-kube-proxy: true"),
        ];
        let merged = stored(Program::K3s, "k3s server", &files).unwrap().unwrap().config;
        assert_eq!((merged.mode, merged.strict_arp), (Some(Mode::Ipvs), true));
        let given =
            stored(Program::K3s, "k3s agent --kube-proxy-arg proxy-mode=nftables", &files).unwrap().unwrap();
        assert_eq!(
            (given.config.mode, given.config.strict_arp, given.file),
            (Some(Mode::Nftables), true, None)
        );
        assert_eq!(
            stored(Program::K3s, "k3s agent", &[]).unwrap().unwrap().config.mode,
            Some(Mode::Iptables)
        );
        assert_eq!(stored(Program::K3s, "k3s server --disable-kube-proxy", &files).unwrap(), None);
    }

    #[test]
    fn a_deleted_file_of_k3s_counts_as_a_change() {
        let (root, view) = root_with(&[("etc/rancher/k3s/config.yaml.d/mode.yaml", "")], &[]);
        std::fs::remove_file(root.path().join("etc/rancher/k3s/config.yaml.d/mode.yaml")).unwrap();
        let launch = read(Program::K3s, &["k3s".into(), "agent".into()], &view).unwrap().unwrap();
        assert!(launch.changed > SystemTime::UNIX_EPOCH);
    }

    #[test]
    fn kubelite_reads_its_arguments_file() {
        let files =
            [("args", "--kubeconfig=${DATA}/proxy.config\n--proxy-mode \"ipvs\"\n# --proxy-mode=x\n")];
        let config =
            stored(Program::Kubelite, "kubelite --proxy-args-file=/args", &files).unwrap().unwrap().config;
        assert_eq!(
            (config.mode, config.kubeconfig.as_deref()),
            (Some(Mode::Ipvs), Some("/data/proxy.config"))
        );
    }
}
