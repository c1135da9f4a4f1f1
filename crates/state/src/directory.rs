use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::{Document, Error, document};

/// No document comes near this: a backup of 10,000 Services takes about 60 MiB.
const LARGEST_DOCUMENT: u64 = 1 << 30;

/// The state directory. Making this value touches nothing; the first write creates the directory.
#[derive(Clone, Debug)]
pub struct StateDir {
    root: PathBuf,
}

/// The right to change this node. The kernel releases it when its holder dies.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl StateDir {
    pub fn new(root: impl Into<PathBuf>) -> StateDir {
        StateDir { root: root.into() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Takes the node's one lock, or fails at once with [`Error::Busy`].
    pub fn lock(&self) -> Result<Lock, Error> {
        self.lock_named("lock")
    }

    /// The same for another lock.
    pub fn lock_named(&self, name: &str) -> Result<Lock, Error> {
        let (file, path) = (self.open_lock(name)?, self.path(name));
        match file.try_lock() {
            Ok(()) => Ok(Lock { _file: file }),
            Err(TryLockError::WouldBlock) => Err(Error::Busy(path)),
            Err(TryLockError::Error(cause)) => Err(Error::io("lock", path)(cause)),
        }
    }

    pub fn await_lock(&self, name: &str) -> Result<Lock, Error> {
        let file = self.open_lock(name)?;
        file.lock().map(|()| Lock { _file: file }).map_err(Error::io("lock", self.path(name)))
    }

    fn open_lock(&self, name: &str) -> Result<File, Error> {
        self.prepare()?;
        private_file().truncate(false).open(self.path(name)).map_err(Error::io("open", self.path(name)))
    }

    pub fn write<D: Document>(&self, name: &str, document: &D) -> Result<(), Error> {
        self.write_with(name, document, &[])
    }

    /// Replaces `name` atomically and durably. `name` may lie in a subdirectory.
    pub fn write_with<D: Document>(&self, name: &str, document: &D, attachment: &[u8]) -> Result<(), Error> {
        proxyshift_crash_points::before(format_args!("write {}", D::KIND));
        self.prepare()?;
        let path = self.path(name);
        let directory = path.parent().unwrap_or(&self.root);
        create_private_directory(directory)?;
        let partial = path.with_added_extension("partial");
        let write = || -> io::Result<()> {
            let mut out = private_file().truncate(true).open(&partial)?;
            document::encode(&mut out, document, attachment)?;
            out.sync_all()?;
            fs::rename(&partial, &path)?;
            File::open(directory)?.sync_all()
        };
        write().map_err(|cause| {
            // A half-written file must not keep a full disk full.
            let _ = fs::remove_file(&partial);
            Error::io("write", &path)(cause)
        })
    }

    /// Makes an empty file, unless there is one.
    pub fn touch(&self, name: &str) -> Result<(), Error> {
        self.prepare()?;
        let path = self.path(name);
        private_file().truncate(false).open(&path).map(drop).map_err(Error::io("create", &path))
    }

    pub fn read<D: Document>(&self, name: &str) -> Result<Option<D>, Error> {
        Ok(self.read_with(name)?.map(|(document, _)| document))
    }

    /// The document and its attachment, or `None` if there is no such file.
    pub fn read_with<D: Document>(&self, name: &str) -> Result<Option<(D, Vec<u8>)>, Error> {
        let path = self.path(name);
        let metadata = match fs::metadata(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(Error::io("read", &path))?,
        };
        if metadata.uid() != own_uid()? || metadata.mode() & 0o022 != 0 {
            return Err(Error::Untrusted { path, problem: "can be written by another user" });
        }
        if !metadata.is_file() || metadata.len() > LARGEST_DOCUMENT {
            return Err(Error::Damaged { path, problem: "it is not a plain file of at most 1 GiB".into() });
        }
        let bytes = fs::read(&path).map_err(Error::io("read", &path))?;
        document::decode(&path, bytes).map(Some)
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.path(name);
        proxyshift_crash_points::before(format_args!("remove {}", name.split('/').next().unwrap_or(name)));
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed
                .and_then(|()| File::open(path.parent().unwrap_or(&self.root))?.sync_all())
                .map_err(Error::io("remove", &path)),
        }
    }

    /// The names of the complete documents in a subdirectory, sorted.
    pub fn list(&self, directory: &str) -> Result<Vec<String>, Error> {
        let path = self.path(directory);
        let entries = match fs::read_dir(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => {
                other.and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(Error::io("list", &path))?
            }
        };
        let mut names: Vec<String> = entries
            .into_iter()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| !name.ends_with(".partial"))
            .collect();
        names.sort();
        Ok(names)
    }

    /// The kubelet creates a hostPath directory as 0755, so the mode is set at every use.
    fn prepare(&self) -> Result<(), Error> {
        create_private_directory(&self.root)?;
        let metadata = fs::metadata(&self.root).map_err(Error::io("read", &self.root))?;
        if metadata.uid() != own_uid()? {
            return Err(Error::Untrusted { path: self.root.clone(), problem: "belongs to another user" });
        }
        if metadata.mode() & 0o1000 != 0 {
            return Err(Error::Untrusted { path: self.root.clone(), problem: "is shared between users" });
        }
        // A mistyped path may be a directory that others need to read.
        let is_private = |entry: io::Result<fs::DirEntry>| {
            entry.and_then(|entry| entry.metadata()).is_ok_and(|file| file.mode() & 0o077 == 0)
        };
        if metadata.mode() & 0o077 != 0
            && fs::read_dir(&self.root).map_err(Error::io("list", &self.root))?.all(is_private)
        {
            fs::set_permissions(&self.root, Permissions::from_mode(0o700))
                .map_err(Error::io("restrict", &self.root))?;
        } else if metadata.mode() & 0o022 != 0 {
            return Err(Error::Untrusted {
                path: self.root.clone(),
                problem: "can be written by another user",
            });
        }
        Ok(())
    }
}

fn own_uid() -> Result<u32, Error> {
    Ok(fs::metadata("/proc/self").map_err(Error::io("read", "/proc/self"))?.uid())
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

fn create_private_directory(path: &Path) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(Error::io("create", path))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::tests::Note;

    #[test]
    fn reading_creates_nothing_and_writing_makes_a_private_directory() {
        let scratch = tempfile::tempdir().unwrap();
        let state = StateDir::new(scratch.path().join("state"));
        assert_eq!(state.read::<Note>("notes/a").unwrap(), None);
        assert!(state.list("notes").unwrap().is_empty());
        assert!(!state.root.exists());

        state.write("notes/a", &Note("x".into())).unwrap();
        assert_eq!(fs::metadata(&state.root).unwrap().mode() & 0o777, 0o700);
        assert_eq!(state.read("notes/a").unwrap(), Some(Note("x".into())));
        fs::write(state.path("notes/b.partial"), "torn").unwrap();
        assert_eq!(state.list("notes").unwrap(), ["a"]);
        state.remove("notes/a").unwrap();
        state.remove("notes/a").unwrap();
        assert!(state.list("notes").unwrap().is_empty());
    }

    #[test]
    fn only_a_directory_without_public_files_is_made_private() {
        for (public_file, expected) in [(false, 0o700), (true, 0o755)] {
            let scratch = tempfile::tempdir().unwrap();
            fs::set_permissions(&scratch, Permissions::from_mode(0o755)).unwrap();
            if public_file {
                fs::write(scratch.path().join("theirs"), "").unwrap();
                fs::set_permissions(scratch.path().join("theirs"), Permissions::from_mode(0o644)).unwrap();
            }
            StateDir::new(scratch.path()).lock().unwrap();
            assert_eq!(fs::metadata(&scratch).unwrap().mode() & 0o777, expected);
        }
    }

    #[test]
    fn a_link_that_another_user_could_have_planted_is_not_followed() {
        let (scratch, victim) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&victim, "whole").unwrap();
        fs::set_permissions(&scratch, Permissions::from_mode(0o777)).unwrap();
        std::os::unix::fs::symlink(&victim, scratch.path().join("a.partial")).unwrap();
        let written = StateDir::new(scratch.path()).write("a", &Note("x".into()));
        assert!(matches!(written, Err(Error::Untrusted { .. })), "{written:?}");
        assert_eq!(fs::read_to_string(&victim).unwrap(), "whole");
    }

    #[test]
    fn the_lock_has_one_holder() {
        let scratch = tempfile::tempdir().unwrap();
        let state = StateDir::new(scratch.path());
        let held = state.lock().unwrap();
        assert!(matches!(state.lock(), Err(Error::Busy(_))));
        drop(held);
        assert!(state.lock().is_ok());
    }

    #[test]
    fn a_file_that_others_can_write_is_not_believed() {
        let scratch = tempfile::tempdir().unwrap();
        let state = StateDir::new(scratch.path());
        state.write("a", &Note("x".into())).unwrap();
        fs::set_permissions(state.path("a"), Permissions::from_mode(0o666)).unwrap();
        assert!(matches!(state.read::<Note>("a"), Err(Error::Untrusted { .. })));
    }
}
