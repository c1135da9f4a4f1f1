use std::{
    fs::{self, File, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Cache, debian, run, runtime, tool};

const INIT: &str = include_str!("vm-init.sh");
/// What the guest needs before it can reach the rest of its modules.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p"];

/// Debian's kernel, unpacked, and an initramfs that mounts this machine's files.
pub(crate) struct GuestKernel {
    /// Holds `lib/modules`.
    pub root: PathBuf,
    pub image: PathBuf,
    pub initramfs: PathBuf,
}

impl GuestKernel {
    pub fn provide(cache: &Cache) -> Result<Self> {
        debian::install(cache, debian::VM_TOOLS)?;
        let root = cache.entry("kernel", |dir| {
            debian::unpack(cache, dir, debian::kernel_package)?;
            if !dir.join("lib").exists() {
                // From Debian 13 on, the modules are under /usr.
                std::os::unix::fs::symlink("usr/lib", dir.join("lib"))?;
            }
            run(tool("depmod").arg("-b").arg(dir).arg(version(dir)?)).map(drop)
        })?;
        let version = version(&root)?;
        let mut hasher = DefaultHasher::new();
        (INIT, BOOT_MODULES, &version).hash(&mut hasher);
        let name = format!("initramfs-{:016x}", hasher.finish());
        let initramfs = cache.entry(&name, |dir| build_initramfs(cache, dir, &root, &version))?.join("image");
        Ok(Self { image: root.join(format!("boot/vmlinuz-{version}")), root, initramfs })
    }
}

fn version(root: &Path) -> Result<String> {
    let modules = fs::read_dir(root.join("lib/modules"))?.next().context("the kernel has no modules")??;
    Ok(modules.file_name().to_string_lossy().into_owned())
}

fn build_initramfs(cache: &Cache, dir: &Path, root: &Path, version: &str) -> Result<()> {
    let tree = tempfile::tempdir()?;
    let tree = tree.path();
    fs::copy(runtime::busybox(cache)?, tree.join("busybox"))?;
    fs::write(tree.join("init"), INIT)?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let mut files = vec!["busybox".to_owned(), "init".to_owned()];

    let plan = run(tool("modprobe")
        .arg("-d")
        .arg(root)
        .args(["-S", version, "--show-depends", "-a"])
        .args(BOOT_MODULES))?;
    let mut seen = Vec::new();
    for module in plan.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
        if !seen.contains(&module) {
            // Numbered, so that the init script's glob loads them in order.
            let name = format!("module-{:02}", seen.len());
            fs::copy(module, tree.join(&name)).with_context(|| format!("cannot copy {module}"))?;
            seen.push(module);
            files.push(name);
        }
    }

    fs::write(tree.join("list"), files.join("\n") + "\n")?;
    fs::create_dir(dir)?;
    let mut cpio = tool("cpio");
    cpio.args(["--create", "--format=newc", "--quiet"]).current_dir(tree);
    run(cpio.stdin(File::open(tree.join("list"))?).stdout(File::create(dir.join("image"))?)).map(drop)
}
