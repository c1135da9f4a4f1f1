use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};

use crate::{
    Host, eventually,
    provision::{Cache, GuestKernel},
};

/// Boots the VM from `outer`, the world's own namespace. Each of `links` is left there as `tapN`, counted
/// from 1, and is `ethN` in the guest.
pub fn boot(outer: &Host, links: usize) -> Result<()> {
    let kernel = GuestKernel::provide(&Cache::open()?)?;
    symlink(&kernel.root, outer.path("bin/kernel"))?;
    let taps: String = (0..=links).map(|n| format!("tuntap add tap{n} mode tap\n")).collect();
    outer.ip(&(taps + "addr add 192.168.70.1/24 dev tap0\nlink set tap0 up\n"));

    let dir = outer.dir().display();
    let options = format!(
        "qemu-system-x86_64 -accel tcg -cpu Westmere -m 2048 -nodefaults -display none -serial stdio -no-reboot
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
        "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests init_on_alloc=0 \
         norandmaps sysctl.net.ipv6.conf.default.accept_dad=0 lab={dir}"
    );
    let (image, initramfs) = (kernel.image.to_string_lossy(), kernel.initramfs.to_string_lossy());
    let boot = ["-kernel", &image, "-initrd", &initramfs, "-append", &cmdline];
    let argv: Vec<_> = options.split_whitespace().chain(nics.split_whitespace()).chain(boot).collect();

    let qemu = outer.spawn_program("vm", &argv);
    eventually("the VM has booted", || qemu.stdout().contains(super::READY) || !qemu.is_running());
    ensure!(qemu.is_running(), "the VM did not boot:\n{}{}", qemu.stdout(), qemu.stderr());
    qemu.detach();
    Ok(())
}
