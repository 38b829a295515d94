//! System calls that neither `socket2` nor `rustix` offers in the form needed.
//!
//! Those on the packet path go through `syscall`, so they are no cancellation points.
#![allow(unsafe_code)]

mod buffers;
mod clock;
mod message;
mod ring;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::time::Duration;

pub(crate) use buffers::Buffers;
pub use clock::Clock;
pub(crate) use clock::wall_nanos;
use libc::{c_int, c_long};
pub(crate) use message::{Incoming, MessageHeader, Outgoing};
pub(crate) use ring::{Ring, has_ring};

/// Longer timeouts are cut to this, which every kernel's clock can hold.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

fn check(result: c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn set_raw_option<T>(socket: &impl AsRawFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (fd, len) = (socket.as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`.
    check(unsafe { libc::setsockopt(fd, level, name, ptr::from_ref(value).cast(), len) }.into()).map(drop)
}

pub(crate) fn set_option(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    set_raw_option(socket, level, name, &value)
}

/// Returns the first `int` of an option, and the length that the kernel reports for it.
fn raw_option(socket: &impl AsRawFd, level: c_int, name: c_int, room: usize) -> io::Result<(c_int, usize)> {
    let (mut value, mut len) = (0, room.min(size_of::<c_int>()) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes of `value`.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &mut len) };
    check(result.into()).map(|_| (value, len as usize))
}

/// Sets an option, and returns whether it took effect. gVisor accepts options that it ignores.
pub(crate) fn has_effect(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> bool {
    set_option(socket, level, name, value).is_ok()
        && raw_option(socket, level, name, size_of::<c_int>()).is_ok_and(|(set, _)| set == value)
}

/// Whether a filter is in force. Asked with an empty buffer, the kernel returns the filter's number of instructions.
pub(crate) fn has_filter(socket: &impl AsRawFd) -> bool {
    raw_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, 0)
        .is_ok_and(|(_, instructions)| instructions > 0)
}

/// Chooses the interface by index, where `socket2` takes an address that two interfaces may share.
pub(crate) fn set_multicast_interface_v4(socket: &impl AsRawFd, ifindex: u32) -> io::Result<()> {
    let any = libc::in_addr { s_addr: 0 };
    let request = libc::ip_mreqn { imr_multiaddr: any, imr_address: any, imr_ifindex: ifindex as c_int };
    set_raw_option(socket, libc::SOL_IP, libc::IP_MULTICAST_IF, &request)
}

/// Attaches a classic BPF program with the socket option `name`.
pub(crate) fn attach(socket: &impl AsRawFd, name: c_int, program: &[libc::sock_filter]) -> io::Result<()> {
    /// A `sock_fprog` with its padding spelt out, which valgrind would find uninitialised.
    #[repr(C)]
    struct Header([u16; size_of::<usize>() / 2], *const libc::sock_filter);

    let mut header = Header(Default::default(), program.as_ptr());
    header.0[0] = program.len().try_into().map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
    set_raw_option(socket, libc::SOL_SOCKET, name, &header)
}

/// Makes the descriptor of `target` refer to what that of `source` does, in one step.
///
/// The C library's `dup3` is interposed, and would take this for the program closing a descriptor of the device's.
pub(crate) fn duplicate_onto(source: &impl AsRawFd, target: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: both descriptors stay open, with the same owners.
    check(unsafe { libc::syscall(libc::SYS_dup3, source.as_raw_fd(), target.as_raw_fd(), libc::O_CLOEXEC) })
        .map(drop)
}

/// The first two numbers of the kernel's release.
pub(crate) fn kernel_version() -> Option<(u32, u32)> {
    let name = rustix::system::uname();
    let mut numbers = name.release().to_str().ok()?.split(|it: char| !it.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Asks for time slices of `slice` for this thread, which Linux grants from 6.12 on and ignores before.
pub(crate) fn set_time_slice(slice: Duration) -> io::Result<()> {
    // SAFETY: a `sched_attr` is only integers, and the kernel touches no more than the size that it is given.
    unsafe {
        let (mut attr, size) = (std::mem::zeroed::<libc::sched_attr>(), size_of::<libc::sched_attr>());
        check(libc::syscall(libc::SYS_sched_getattr, 0usize, &raw mut attr, size, 0usize))?;
        if attr.sched_policy != libc::SCHED_OTHER as u32 {
            return Ok(());
        }
        attr.sched_runtime = slice.as_nanos() as u64;
        check(libc::syscall(libc::SYS_sched_setattr, 0usize, &raw const attr, 0usize)).map(drop)
    }
}

/// The events that an epoll instance has reported.
#[derive(Default)]
pub(crate) struct ReadyList {
    events: Vec<libc::epoll_event>,
    len: usize,
}

impl ReadyList {
    pub fn make_room(&mut self, count: usize) {
        self.events.resize(count, libc::epoll_event { events: 0, u64: 0 });
        self.len = 0;
    }

    /// Asks what is ready now. `rustix` leaves an argument of this call unset, which valgrind reports.
    #[inline]
    pub fn fill(&mut self, epoll: BorrowedFd<'_>) {
        let (epoll, events, room) = (epoll.as_raw_fd(), self.events.as_mut_ptr(), self.events.len());
        // SAFETY: the kernel writes at most as many events as there is room for.
        let ready =
            unsafe { libc::syscall(libc::SYS_epoll_pwait, epoll, events, room, 0usize, 0usize, 0usize) };
        self.len = ready.max(0) as usize;
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn token(&self, place: usize) -> u64 {
        self.events[place].u64
    }

    /// Returns an event's token as a descriptor, for an instance that was given descriptors as tokens.
    #[inline]
    pub fn descriptor(&self, place: usize) -> RawFd {
        self.token(place) as RawFd
    }
}

/// Returns the process and the user at the other end of a Unix socket. The id of a process in another PID namespace is
/// 0, which `rustix` cannot represent.
pub fn peer_credentials(socket: &impl AsRawFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes of `peer`.
    let result = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    check(result.into()).map(|_| peer)
}

pub(crate) fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// Waits until any descriptor is ready, and returns whether one is. A signal counts as a timeout.
#[inline]
pub(crate) fn poll(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> bool {
    let mut timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.min(FOR_EVER).as_secs() as _,
        tv_nsec: timeout.subsec_nanos() as _,
    });
    let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: the kernel reads and writes only `fds` and `timeout`.
    unsafe { libc::syscall(libc::SYS_ppoll, fds.as_mut_ptr(), fds.len(), timeout, 0usize, 0usize) > 0 }
}
