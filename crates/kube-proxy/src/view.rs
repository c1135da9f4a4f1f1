use std::{
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use nix::fcntl::OFlag;
use procfs::process::Process;
use proxyshift_model::{Backend, ProxyProcess};

/// A ConfigMap holds no more.
const LARGEST_FILE: u64 = 1 << 20;
/// The kernel's own limit.
const MOST_LINKS: usize = 40;
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The files and environment of one process, as it sees them.
///
/// The kernel resolves an absolute symlink below `/proc/PID/root` against *our* root, so paths are
/// walked here. The root is held open: a reused pid cannot redirect it.
#[derive(Debug)]
pub struct ProcessView {
    root: File,
    directory: PathBuf,
    environment: Vec<(String, String)>,
}

/// Where a path leads in a process's root.
#[derive(Debug)]
pub struct Resolved {
    /// Absolute in that root, and free of symlinks.
    pub path: PathBuf,
    /// When the file, or a symlink on the way to it, last changed.
    pub changed: SystemTime,
}

impl ProcessView {
    /// Fails with `NotFound` once the process has ended, even if another has its pid.
    pub fn open(process: &ProxyProcess) -> io::Result<ProcessView> {
        let base = PathBuf::from(format!("/proc/{}", process.pid));
        let root = File::open(base.join("root"))?;
        let (root_name, directory) = (fs::read_link(base.join("root"))?, fs::read_link(base.join("cwd"))?);
        let mut environment: Vec<_> = String::from_utf8_lossy(&fs::read(base.join("environ"))?)
            .split('\0')
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        // In setting its title, k3s wipes its first variable. It keeps its own programs beside itself.
        if process.program.starts_with("k3s") && environment.iter().all(|(name, _)| name != "PATH") {
            let own = fs::read_link(base.join("exe"))?.with_file_name("");
            environment.push(("PATH".into(), format!("{0}:{USUAL_PATH}:{0}aux", own.display())));
        }
        let stat = Process::new(process.pid).and_then(|now| now.stat());
        if !stat.is_ok_and(|stat| stat.starttime == process.start_ticks) {
            return Err(io::Error::new(ErrorKind::NotFound, "the process has ended"));
        }
        let directory = Path::new("/").join(directory.strip_prefix(root_name).unwrap_or(&directory));
        Ok(ProcessView { root, directory, environment })
    }

    /// The files below `root`, as a process with that root and no environment would see them.
    pub fn of_root(root: &Path) -> io::Result<ProcessView> {
        Ok(ProcessView { root: File::open(root)?, directory: "/".into(), environment: Vec::new() })
    }

    /// A path to its root, fit for `chroot`, that holds while this value lives.
    pub fn root(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.root.as_raw_fd()).into()
    }

    /// A variable of the environment that it started with.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn environment(&self) -> &[(String, String)] {
        &self.environment
    }

    pub fn resolve(&self, path: &Path) -> io::Result<Resolved> {
        let steps = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut ahead = steps(&self.directory.join(path));
        let (mut here, mut changed, mut links) = (PathBuf::from("/"), SystemTime::UNIX_EPOCH, 0);
        while let Some(step) = ahead.pop() {
            if step == ".." {
                here.pop();
                continue;
            }
            here.push(step);
            let metadata = fs::symlink_metadata(self.outside(&here))?;
            if !metadata.is_dir() {
                changed = changed.max(change_time(&metadata));
            }
            if metadata.is_symlink() {
                links += 1;
                if links > MOST_LINKS {
                    return Err(nix::Error::ELOOP.into());
                }
                ahead.extend(steps(&fs::read_link(self.outside(&here))?));
                here.pop();
            }
        }
        Ok(Resolved { path: here.components().collect(), changed })
    }

    /// Never a FIFO or a device.
    pub fn open_plain(&self, path: &Path) -> io::Result<File> {
        let path = self.outside(&self.resolve(path)?.path);
        if !fs::symlink_metadata(&path)?.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        File::options().read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path)
    }

    /// Reads a plain file of at most 1 MiB, and says when it last changed.
    pub fn read(&self, path: &Path) -> io::Result<(Vec<u8>, SystemTime)> {
        let resolved = self.resolve(path)?;
        let file = self.open_plain(&resolved.path)?;
        let mut bytes = Vec::new();
        (&file).take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(io::Error::other("it is larger than 1 MiB"));
        }
        Ok((bytes, resolved.changed.max(change_time(&file.metadata()?))))
    }

    pub fn changed(&self, directory: &Path) -> io::Result<SystemTime> {
        Ok(change_time(&fs::metadata(self.outside(&self.resolve(directory)?.path))?))
    }

    /// The names in a directory, sorted.
    pub fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let entries = fs::read_dir(self.outside(&self.resolve(directory)?.path))?;
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    /// Where its `PATH` finds `program`. Symlinks are left in, since a multi-call binary needs its name.
    pub fn which(&self, program: &str) -> Option<PathBuf> {
        let runs = |path: &PathBuf| {
            let metadata = self.resolve(path).and_then(|found| fs::metadata(self.outside(&found.path)));
            metadata.is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
        };
        self.variable("PATH")?.split(':').map(|directory| Path::new(directory).join(program)).find(runs)
    }

    /// iptables-wrapper and k3s's script repoint the symlinks at their first run. While `iptables` still
    /// leads to one of those, its choice is unknown.
    pub(crate) fn iptables_backend(&self) -> Option<Backend> {
        match self.resolve(&self.which("iptables")?).ok()?.path.file_name()?.to_str()? {
            "xtables-nft-multi" | "iptables-nft" => Some(Backend::Nft),
            "xtables-legacy-multi" | "iptables-legacy" | "xtables-multi" => Some(Backend::Legacy),
            _ => None,
        }
    }

    fn outside(&self, path: &Path) -> PathBuf {
        self.root().join(path.strip_prefix("/").unwrap_or(path))
    }
}

fn change_time(metadata: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn k3s_has_a_path_even_once_it_has_wiped_it() {
        let mut child = std::process::Command::new("/bin/sleep").arg("60").env_clear().spawn().unwrap();
        let pid = child.id() as i32;
        let start_ticks = Process::new(pid).unwrap().stat().unwrap().starttime;
        let finds = ["k3s", "kube-proxy"].map(|name| {
            let process = ProxyProcess {
                pid,
                start_ticks,
                form: proxyshift_model::Form::Embedded,
                program: name.into(),
            };
            ProcessView::open(&process).unwrap().which("sleep").is_some()
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(finds, [true, false]);
    }

    /// A root that holds executable `files`, and `links` from a name to a target.
    pub fn root_with(files: &[(&str, &str)], links: &[(&str, &str)]) -> (tempfile::TempDir, ProcessView) {
        let root = tempfile::tempdir().unwrap();
        let place = |name: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        for (name, text) in files {
            fs::write(place(name), text).unwrap();
            fs::set_permissions(place(name), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
        }
        links.iter().for_each(|(name, target)| symlink(target, place(name)).unwrap());
        let environment = [("PATH", "/usr/local/sbin:/sbin"), ("DATA", "/data")];
        let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
        let view = ProcessView { root: File::open(&root).unwrap(), directory: "/etc".into(), environment };
        (root, view)
    }

    #[test]
    fn symlinks_stay_inside_the_root() {
        let links = [
            ("cm/config", "..data/config"),
            ("cm/..data", "./..2026"),
            ("absolute", "/etc/passwd"),
            ("climbing", "../../../../etc/passwd"),
            ("loop", "loop"),
        ];
        let (_root, view) = root_with(&[("cm/..2026/config", "mounted"), ("etc/passwd", "inner")], &links);
        let read =
            |path: &str| view.read(Path::new(path)).map(|(bytes, _)| String::from_utf8(bytes).unwrap());
        assert_eq!(read("/cm/config").unwrap(), "mounted");
        for path in ["/absolute", "/climbing", "passwd"] {
            assert_eq!(read(path).unwrap(), "inner");
        }
        assert_eq!(read("/loop").unwrap_err().raw_os_error(), Some(nix::Error::ELOOP as i32));
        assert_eq!(read("/cm").unwrap_err().to_string(), "it is not a plain file");
    }

    #[test]
    fn a_huge_file_is_refused() {
        let (_root, view) = root_with(&[("big", &"#".repeat((1 << 20) + 1))], &[]);
        assert_eq!(view.read(Path::new("/big")).unwrap_err().to_string(), "it is larger than 1 MiB");
    }

    #[test]
    fn the_backend_is_where_the_alternatives_lead() {
        for (program, expected) in [
            ("xtables-legacy-multi", Some(Backend::Legacy)),
            ("xtables-nft-multi", Some(Backend::Nft)),
            ("iptables-wrapper", None),
        ] {
            let links = [
                ("sbin", "usr/sbin"),
                ("usr/local/sbin/iptables", "dangling"),
                ("usr/sbin/iptables", "/etc/alternatives/iptables"),
                ("etc/alternatives/iptables", &format!("/usr/sbin/{program}")),
            ];
            let (_root, view) = root_with(&[(&format!("usr/sbin/{program}"), "")], &links);
            assert_eq!(view.which("iptables"), Some("/sbin/iptables".into()));
            assert_eq!(view.iptables_backend(), expected);
        }
    }
}
