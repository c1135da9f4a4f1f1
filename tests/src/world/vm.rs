use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};

use crate::{
    Host, eventually,
    provision::{Cache, GuestKernel},
};

#[derive(Clone, Copy)]
pub struct Hardware {
    /// Each is `tapN` outside, counted from 1, and `ethN` in the guest.
    pub links: usize,
    pub cores: u32,
    pub gibibytes: u32,
}

impl Hardware {
    pub const SMALL: Self = Self { links: 0, cores: 1, gibibytes: 2 };
}

/// Boots the VM from `outer`, the world's own namespace.
pub fn boot(outer: &Host, Hardware { links, cores, gibibytes }: Hardware) -> Result<()> {
    let kernel = GuestKernel::provide(&Cache::open()?)?;
    symlink(&kernel.root, outer.path("bin/kernel"))?;
    let taps: String = (0..=links).map(|n| format!("tuntap add tap{n} mode tap\n")).collect();
    outer.ip(&(taps + "addr add 192.168.70.1/24 dev tap0\nlink set tap0 up\n"));

    let dir = outer.dir().display();
    // With room for one core only, QEMU 7 leaves out the guest's memory barriers, and a busy network card stalls.
    let sockets = cores.max(2);
    let options = format!(
        "qemu-system-x86_64 -accel tcg -cpu Westmere -smp {cores},maxcpus={sockets} -m {gibibytes}G
         -nodefaults -display none -serial stdio
         -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
         -virtfs local,path={dir},mount_tag=lab,security_model=none"
    );
    let nics: String = (0..=links)
        .map(|n| {
            format!(
                " -netdev tap,id=n{n},ifname=tap{n},script=no,downscript=no
                  -device virtio-net-pci,netdev=n{n},romfile="
            )
        })
        .collect();
    // A busy host makes the emulated timer look broken, hence no_timer_check. With norandmaps a
    // program keeps its addresses, so QEMU translates it once and not at every start.
    let cmdline = format!(
        "console=ttyS0 quiet mitigations=off no_timer_check cryptomgr.notests init_on_alloc=0 \
         norandmaps nr_cpus={cores} sysctl.net.ipv6.conf.default.accept_dad=0 lab={dir}"
    );
    let (image, initramfs) = (kernel.image.to_string_lossy(), kernel.initramfs.to_string_lossy());
    let boot = ["-kernel", &image, "-initrd", &initramfs, "-append", &cmdline];
    let argv: Vec<_> = options.split_whitespace().chain(nics.split_whitespace()).chain(boot).collect();

    let qemu = outer.spawn_program("vm", &argv);
    let has_booted = || qemu.stdout().contains(super::READY);
    eventually("the VM has booted", || {
        has_booted() || qemu.stdout().contains("Kernel panic") || !qemu.is_running()
    });
    ensure!(has_booted(), "the VM did not boot:\n{}{}", qemu.stdout(), qemu.stderr());
    qemu.detach();
    Ok(())
}

/// Resets the VM with no shutdown, and waits until it is back.
pub fn reset(guest: &Host) {
    assert!(guest.in_vm(), "only a VM can be reset");
    let boots = || {
        let logs = fs::read_dir(guest.path("logs")).into_iter().flatten().flatten().map(|entry| entry.path());
        let consoles = logs.filter(|path| path.to_string_lossy().ends_with("-vm.out")).flat_map(fs::read);
        consoles.map(|text| String::from_utf8_lossy(&text).matches(super::READY).count()).sum::<usize>()
    };
    let before = boots();
    // The answer has to leave the VM first.
    guest.sh("(until [ -e reset ]; do sleep 0.1; done; rm reset; echo b >/proc/sysrq-trigger) &");
    guest.write("reset", "");
    eventually("the VM has booted again", || boots() > before);
}
