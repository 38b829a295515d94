//! The system calls that set up an emulated host: its namespaces, its sysfs and its tap.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use super::{check, interface_request};

/// Enters a new user namespace. The process must be single-threaded.
pub fn enter_new_user() -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    check(unsafe { libc::unshare(libc::CLONE_NEWUSER) }).map(drop)
}

/// Moves only the calling thread into new network and mount namespaces.
pub fn enter_new_network() -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) }).map(drop)
}

/// Mounts a new sysfs over `/sys`, after making the thread's mounts private so that the machine is
/// unaffected.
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

/// Always offloads checksums to the tap, as to a NIC. With `batches`, also offloads TCP and UDP segmentation.
pub fn set_tap_offloads(tap: &OwnedFd, batches: bool) -> io::Result<()> {
    let segmentation = libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_USO4 | libc::TUN_F_USO6;
    let offloads = libc::TUN_F_CSUM | if batches { segmentation } else { 0 };
    // SAFETY: this request takes a number.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)) })
        .map(drop)
}
