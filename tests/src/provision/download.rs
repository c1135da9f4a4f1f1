use std::{
    env::consts::ARCH,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{run, tool};

const ETCD_RELEASE: &str = "3.5.21";

/// The sites of the official releases.
pub struct Official<'a> {
    kubernetes: &'a str,
    etcd: &'a str,
}

impl Official<'_> {
    pub const SITES: Official<'static> = Official {
        kubernetes: "https://dl.k8s.io/release",
        etcd: "https://github.com/etcd-io/etcd/releases/download",
    };

    /// Puts a program in `bin`, once it matches the checksum that is published beside it.
    pub fn install(&self, name: &str, release: &str, bin: &Path) -> Result<()> {
        let scratch = tempfile::tempdir_in(bin)?;
        let file = scratch.path().join("download");
        if name == "etcd" {
            let site = format!("{}/v{ETCD_RELEASE}", self.etcd);
            let folder = format!("etcd-v{ETCD_RELEASE}-linux-{}", go_arch());
            let archive = format!("{folder}.tar.gz");
            let sums = run(&mut curl(&format!("{site}/SHA256SUMS")))?;
            let sum = sums.lines().find_map(|line| line.strip_suffix(&archive));
            let sum = sum.with_context(|| format!("{site}/SHA256SUMS does not list {archive}"))?;
            fetch(&format!("{site}/{archive}"), sum, &file)?;
            let member = format!("{folder}/etcd");
            run(tool("tar")
                .arg("-xzf")
                .arg(&file)
                .arg("-C")
                .arg(bin)
                .args(["--strip-components=1", &member]))?;
        } else {
            let url = format!("{}/v{release}/bin/linux/{}/{name}", self.kubernetes, go_arch());
            fetch(&url, &run(&mut curl(&format!("{url}.sha256")))?, &file)?;
            fs::rename(&file, bin.join(name))?;
        }
        Ok(fs::set_permissions(bin.join(name), Permissions::from_mode(0o755))?)
    }
}

pub fn go_arch() -> &'static str {
    match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub(super) fn curl(url: &str) -> Command {
    let mut command = tool("curl");
    command.args(["--fail", "--silent", "--show-error", "--location", "--retry", "3"]);
    command.args(["--connect-timeout", "20", "--proto-redir", "=https", url]);
    command
}

pub(super) fn fetch(url: &str, published: &str, file: &Path) -> Result<()> {
    run(curl(url).arg("--output").arg(file))?;
    let actual = run(tool("sha256sum").stdin(fs::File::open(file)?))?;
    let [actual, published] = [&actual, published].map(|line| line.split_whitespace().next().unwrap_or(""));
    ensure!(
        actual.eq_ignore_ascii_case(published),
        "{url} has the SHA-256 {actual}, not the published {published:?}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
        thread,
    };

    use super::*;

    /// The SHA-256 of "abc".
    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// Serves `files` on loopback and installs `name` from there.
    fn install(name: &str, files: Vec<(String, Vec<u8>)>) -> (Result<()>, tempfile::TempDir) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let file = files.iter().find(|(path, _)| head[0].split(' ').nth(1) == Some(path));
                let (status, body) = file.map_or((404, &[][..]), |(_, body)| (200, body));
                write!(stream, "HTTP/1.0 {status} -\r\n\r\n").unwrap();
                stream.write_all(body).unwrap();
            }
        });
        let bin = tempfile::tempdir().unwrap();
        (Official { kubernetes: &site, etcd: &site }.install(name, "1.34.3", bin.path()), bin)
    }

    fn kube_proxy(body: &str, sum: Option<&str>) -> Vec<(String, Vec<u8>)> {
        let path = format!("/v1.34.3/bin/linux/{}/kube-proxy", go_arch());
        let sum = sum.map(|sum| (format!("{path}.sha256"), sum.into()));
        sum.into_iter().chain([(path, body.into())]).collect()
    }

    #[test]
    fn a_program_that_matches_its_checksum_is_installed() {
        let (result, bin) = install("kube-proxy", kube_proxy("abc", Some(&format!("{ABC}\n"))));
        result.unwrap();
        let program = bin.path().join("kube-proxy");
        assert_eq!(fs::read_to_string(&program).unwrap(), "abc");
        assert_eq!(program.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }

    #[test]
    fn a_wrong_empty_or_missing_checksum_installs_nothing() {
        for (sum, cause) in [(Some(ABC), "not the published"), (Some(""), "not the published"), (None, "404")]
        {
            let (result, bin) = install("kube-proxy", kube_proxy("abd", sum));
            let error = result.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert_eq!(fs::read_dir(&bin).unwrap().count(), 0);
        }
    }

    #[test]
    fn etcd_is_taken_out_of_its_archive() {
        let dir = tempfile::tempdir().unwrap();
        let folder = format!("etcd-v{ETCD_RELEASE}-linux-{}", go_arch());
        let archive = format!("{folder}.tar.gz");
        fs::create_dir(dir.path().join(&folder)).unwrap();
        fs::write(dir.path().join(&folder).join("etcd"), "abc").unwrap();
        run(tool("tar").args(["-czf", &archive, &folder]).current_dir(&dir)).unwrap();
        let sum = run(tool("sha256sum").arg(&archive).current_dir(&dir)).unwrap();
        let files = vec![
            (format!("/v{ETCD_RELEASE}/SHA256SUMS"), format!("{ABC}  another.zip\n{sum}").into()),
            (format!("/v{ETCD_RELEASE}/{archive}"), fs::read(dir.path().join(&archive)).unwrap()),
        ];

        let (result, bin) = install("etcd", files);
        result.unwrap();
        assert_eq!(fs::read_to_string(bin.path().join("etcd")).unwrap(), "abc");
    }
}
