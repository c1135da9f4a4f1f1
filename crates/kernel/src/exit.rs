//! How a process ended that is no child of ours.

use std::{
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
};

/// `PIDFD_GET_INFO` for the first 64 bytes of `struct pidfd_info`, which end in the exit status.
const GET_INFO: libc::Ioctl = 0xC040_FF0B_u32 as libc::Ioctl;
const INFO_EXIT: u32 = 1 << 3;

/// Blocks until it has ended. Before Linux 6.15 the status is known only if its parent is slower than we are.
#[allow(unsafe_code)]
pub fn await_end(pid: i32) -> Option<ExitStatus> {
    // SAFETY: it takes only numbers.
    let descriptor =
        i32::try_from(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).ok().filter(|fd| *fd >= 0)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let process = unsafe { OwnedFd::from_raw_fd(descriptor) };
    let mut ended = libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one entry, and told so.
    while unsafe { libc::poll(&mut ended, 1, -1) } < 0
        && nix::errno::Errno::last() == nix::errno::Errno::EINTR
    {}

    // The last field of a zombie's `stat` is its status.
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields = stat.rsplit_once(") Z ").map(|(_, fields)| fields.split_whitespace());
    let status = fields.and_then(|mut fields| fields.nth(48)?.parse().ok()).or_else(|| {
        let mut info = [0_u32; 16];
        info[..2].copy_from_slice(&if cfg!(target_endian = "little") {
            [INFO_EXIT, 0]
        } else {
            [0, INFO_EXIT]
        });
        // SAFETY: the request says that it writes 64 bytes, and `info` has them.
        let is_known = unsafe { libc::ioctl(process.as_raw_fd(), GET_INFO, info.as_mut_ptr()) } == 0;
        (is_known && (info[0] | info[1]) & INFO_EXIT != 0).then_some(info[15] as i32)
    });
    status.map(ExitStatus::from_raw)
}
