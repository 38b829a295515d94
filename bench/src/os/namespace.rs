//! The system calls that make a host: namespaces, its sysfs and its tap.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use super::{check, interface_request};

/// The process must have one thread.
pub fn enter_new_user() -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    check(unsafe { libc::unshare(libc::CLONE_NEWUSER) }).map(drop)
}

/// Moves the calling thread alone, which also gets mounts of its own.
pub fn enter_new_network() -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) }).map(drop)
}

/// Covers `/sys` in the calling thread's mounts, once those have stopped propagating to the machine's.
pub fn mount_own_sysfs() -> io::Result<()> {
    let (none, sysfs) = (ptr::null(), c"sysfs".as_ptr());
    // SAFETY: the strings are terminated, and neither kind of mount takes data.
    unsafe {
        check(libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, ptr::null()))?;
        check(libc::mount(sysfs, c"/sys".as_ptr(), sysfs, 0, ptr::null())).map(drop)
    }
}

/// Makes an interface in the calling thread's namespace, whose frames come and go with a `virtio_net_hdr`.
pub fn create_tap(name: &str) -> io::Result<OwnedFd> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut request = interface_request(name);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    // SAFETY: this request takes an `ifreq` with a terminated name.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(tap.into())
}

/// Checksums are always left to the tap, as they are to a NIC. With `batches`, so is TCP and UDP segmentation.
pub fn set_tap_offloads(tap: &OwnedFd, batches: bool) -> io::Result<()> {
    let segmentation = libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_USO4 | libc::TUN_F_USO6;
    let offloads = libc::TUN_F_CSUM | if batches { segmentation } else { 0 };
    // SAFETY: this request takes a number.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)) })
        .map(drop)
}
