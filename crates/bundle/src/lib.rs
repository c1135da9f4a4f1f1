//! The archive for a bug report: a `.tar.gz` whose first file names its version.

mod redact;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
pub use redact::mask;
use serde_json::Value;

/// The node, for a rehearsal elsewhere.
pub const RECORDING: &str = "node.cbor";
const MARK: &str = "proxyshift-bundle";
const VERSION: u32 = 1;
const LARGEST: u64 = 1 << 30;
const MISSING: &str = ".missing";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is no whole .tar.gz of at most 1 GiB unpacked: {0}")]
    Unreadable(#[from] io::Error),
    #[error("it is not a proxyshift bundle")]
    NotABundle,
    #[error("it is a bundle of version {0}, and this release reads up to {VERSION}")]
    TooNew(u32),
    #[error("it has no {name}: {why}")]
    Lacks { name: String, why: String },
}

/// Files by name. Text and JSON lose their secrets as they come in.
#[derive(Default)]
pub struct Bundle(BTreeMap<String, Vec<u8>>);

impl Bundle {
    pub fn add_json(&mut self, name: &str, value: Result<Value, impl Display>) {
        self.add_bytes(name, value.map(|value| format!("{:#}\n", redact::json(value)).into()));
    }

    pub fn add_text(&mut self, name: &str, text: Result<String, impl Display>) {
        self.add_bytes(name, text.map(|text| redact::text(&text).into()));
    }

    /// Taken as they are. For a part that could not be had, the bundle says why.
    pub fn add_bytes(&mut self, name: &str, bytes: Result<Vec<u8>, impl Display>) {
        match bytes {
            Ok(bytes) => self.0.insert(name.to_owned(), bytes),
            Err(why) => self.0.insert(format!("{name}{MISSING}"), redact::text(&format!("{why:#}\n")).into()),
        };
    }

    pub fn get(&self, name: &str) -> Result<&[u8], Error> {
        self.0.get(name).map(Vec::as_slice).ok_or_else(|| {
            let why = self.missing().find(|(missing, _)| *missing == name);
            Error::Lacks {
                name: name.to_owned(),
                why: why.map_or("none was taken".to_owned(), |(_, why)| why),
            }
        })
    }

    /// Each part that could not be had, with the reason.
    pub fn missing(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.iter().filter_map(|(name, why)| {
            Some((name.strip_suffix(MISSING)?, String::from_utf8_lossy(why).trim().to_owned()))
        })
    }

    /// To a new file that only its owner may read, since it maps the node's network.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        self.write(options.write(true).create_new(true).open(path)?)
            .inspect_err(|_| _ = std::fs::remove_file(path))
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::fast()));
        let mark = format!("{MARK} {VERSION}\n").into_bytes();
        for (name, bytes) in
            [(MARK, &mark)].into_iter().chain(self.0.iter().map(|(name, bytes)| (&**name, bytes)))
        {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            archive.append_data(&mut header, name, &bytes[..])?;
        }
        archive.into_inner()?.finish()?.flush()
    }

    /// Into memory: no name in it ever becomes a path.
    pub fn read(source: impl Read) -> Result<Bundle, Error> {
        let (mut archive, mut bundle) =
            (tar::Archive::new(GzDecoder::new(source).take(LARGEST)), Bundle::default());
        for entry in archive.entries()? {
            let (mut entry, mut bytes) = (entry?, Vec::new());
            // A sparse member could grow past any limit.
            if !entry.header().entry_type().is_file() {
                continue;
            }
            entry.read_to_end(&mut bytes)?;
            bundle.0.insert(
                String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned(),
                bytes,
            );
        }
        // The checksum comes last.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        let mark = String::from_utf8(bundle.0.remove(MARK).unwrap_or_default()).unwrap_or_default();
        match mark.strip_prefix(MARK).and_then(|version| version.trim().parse().ok()) {
            Some(..=VERSION) => Ok(bundle),
            Some(version) => Err(Error::TooNew(version)),
            None => Err(Error::NotABundle),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_comes_back_whole_or_is_refused_with_the_cause() {
        let (mut bundle, mut file) = (Bundle::default(), Vec::new());
        bundle.add_text("log", Ok::<_, &str>("token=hunter2".into()));
        bundle.add_bytes(RECORDING, Err("no tun"));
        bundle.write(&mut file).unwrap();
        let again = Bundle::read(&file[..]).unwrap();
        assert_eq!(again.get("log").unwrap(), b"token=REMOVED");
        assert_eq!(again.get(RECORDING).unwrap_err().to_string(), "it has no node.cbor: no tun");
        for length in 1..file.len() {
            assert!(Bundle::read(&file[..length]).is_err(), "{length}");
        }
        bundle.0.insert(MARK.into(), b"proxyshift-bundle 2".into());
        file.clear();
        bundle.write(&mut file).unwrap();
        assert!(matches!(Bundle::read(&file[..]), Err(Error::TooNew(2))));
    }
}
