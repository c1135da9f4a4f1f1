//! The tun devices that stand for the node's links.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
};

use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        stat::{Mode, SFlag, makedev, mknod},
    },
};
use proxyshift_model::printable;

use crate::{Error, netlink::name_bytes};

const TUN: &str = "/dev/net/tun";
/// The size of `struct ifreq`, rounded up. Its flags follow the name.
const REQUEST_SIZE: usize = 48;
/// With fewer links, the usual limit of 1,024 descriptors holds several twins.
const MANY_LINKS: usize = 64;

/// What is written to `file` arrives on the link, and what leaves by the link is read from it.
pub struct Device {
    pub name: String,
    pub file: File,
}

/// Makes room for `count` devices. Must run on a thread that ends with the twin's building.
pub(super) fn prepare(count: usize) -> Result<(), Error> {
    let prepare = || -> io::Result<()> {
        if count > MANY_LINKS {
            let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
            setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        }
        match std::fs::metadata(TUN) {
            Err(error) if error.kind() == ErrorKind::NotFound => make_own_node(),
            other => other.map(drop),
        }
    };
    prepare().map_err(|cause| Error::io("prepare the twin's links", &cause))
}

/// The node appears only once the module is loaded, and opening it is what loads the module.
fn make_own_node() -> io::Result<()> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(none, "/dev", none, MsFlags::MS_PRIVATE, none)?;
    mount(Some("twin"), "/dev", Some("tmpfs"), MsFlags::empty(), none)?;
    std::fs::create_dir("/dev/net")?;
    Ok(mknod(TUN, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(10, 200))?)
}

impl Device {
    pub(super) fn create(name: &str, index: u32) -> Result<Device, Error> {
        let create = || -> io::Result<File> {
            let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(TUN)?;
            let mut request = [0; REQUEST_SIZE];
            request[..4].copy_from_slice(&index.to_ne_bytes());
            control(&file, libc::TUNSETIFINDEX, &mut request)?;
            request.fill(0);
            request.iter_mut().zip(name_bytes(name).iter().take(15)).for_each(|(slot, byte)| *slot = *byte);
            request[16..18].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
            control(&file, libc::TUNSETIFF, &mut request)?;
            // Deleted with its descriptor, each would wait for the kernel's readers. Now all go at once.
            control(&file, libc::TUNSETPERSIST, &mut request)?;
            Ok(file)
        };
        let file = create()
            .map_err(|cause| Error::io(format!("make a tun device for {}", printable(name)), &cause))?;
        Ok(Device { name: name.to_owned(), file })
    }
}

#[allow(unsafe_code)]
fn control(file: &File, request: libc::Ioctl, argument: &mut [u8; REQUEST_SIZE]) -> Result<(), Errno> {
    // SAFETY: these requests read and write at most one `struct ifreq`, and `argument` is longer.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request, argument.as_mut_ptr()) }).map(drop)
}
