//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

pub mod namespace;
pub mod seccomp;

use std::io::{self, IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{mem, ptr};

use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use socket2::SockAddr;

/// The size of the largest GRO batch.
pub const BATCH_ROOM: usize = 64 * 1024;
/// The IPv4, UDP and the longest RoCE headers, and the ICRC.
const OVERHEAD: u32 = 20 + 8 + 12 + 16 + 4 + 4;

/// Makes the kernel kill the child when the thread that starts it ends.
pub fn end_with_us(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

pub fn confine_to_two_cores(command: &mut Command) -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut two = CpuSet::new();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(2).for_each(|core| two.set(core));
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &two)?)) };
    Ok(())
}

/// Calls `epoll_wait` through the C library, as programs do, so that urxe's interposed version runs.
pub fn epoll_wait(epoll: BorrowedFd<'_>, events: &mut [libc::epoll_event]) -> io::Result<usize> {
    // SAFETY: there is room for that many events.
    let count = unsafe { libc::epoll_wait(epoll.as_raw_fd(), events.as_mut_ptr(), events.len() as i32, -1) };
    match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        count => count,
    }
}

/// Returns an interface's MTU. This uses an ioctl because sysfs may show another network namespace.
pub fn mtu(netdev: &str) -> io::Result<u32> {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None)?;
    let mut request = interface_request(netdev);
    // SAFETY: this request takes an `ifreq` with a terminated name.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) })?;
    // SAFETY: the request has set this member.
    Ok(unsafe { request.ifr_ifru.ifru_mtu } as u32)
}

fn interface_request(netdev: &str) -> libc::ifreq {
    // SAFETY: zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(netdev.bytes().take(libc::IFNAMSIZ - 1)) {
        *to = from as _;
    }
    request
}

/// Lets the calling thread preempt ordinary ones, if it has the right to.
pub fn try_real_time_priority() {
    // SAFETY: zeros are a valid `sched_param`, and it outlives the call.
    unsafe {
        let mut parameters: libc::sched_param = mem::zeroed();
        parameters.sched_priority = 1;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &raw const parameters);
    }
}

/// Returns the largest RoCE path MTU that fits a link's MTU.
pub fn path_mtu(link_mtu: u32) -> u32 {
    [4096, 2048, 1024, 512].into_iter().find(|payload| payload + OVERHEAD <= link_mtu).unwrap_or(256)
}

pub fn enable_gro(socket: &UdpSocket) -> io::Result<()> {
    let on: libc::c_int = 1;
    let (value, length) = ((&raw const on).cast(), size_of_val(&on) as _);
    // SAFETY: the value and its length belong together.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, libc::UDP_GRO, value, length) })
        .map(drop)
}

/// The control message that sets the size of a GSO batch's segments.
#[repr(C)]
struct SegmentSize(libc::cmsghdr, u16);

/// Sends GSO batches in one system call. Each batch is a pair of its bytes and its segment size.
pub fn send_batches<'a>(
    socket: &UdpSocket,
    to: &SockAddr,
    batches: impl Iterator<Item = (&'a [u8], u16)>,
) -> io::Result<()> {
    // SAFETY: zeros are valid for these plain C structures.
    let (mut control, mut message): (libc::cmsghdr, libc::mmsghdr) = unsafe { mem::zeroed() };
    (control.cmsg_level, control.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
    control.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
    let batches: Vec<_> =
        batches.map(|(bytes, size)| (IoSlice::new(bytes), SegmentSize(control, size))).collect();
    let messages = batches.iter().map(|(bytes, control)| {
        let header = &mut message.msg_hdr;
        (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        (header.msg_iov, header.msg_iovlen) = (ptr::from_ref(bytes).cast_mut().cast(), 1);
        header.msg_control = ptr::from_ref(control).cast_mut().cast();
        header.msg_controllen = size_of::<SegmentSize>() as _;
        message
    });
    let mut messages: Vec<_> = messages.collect();
    // SAFETY: all that the messages point to outlives the call and is only read; an `IoSlice` is an `iovec`.
    check(unsafe { libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), messages.len() as _, 0) })
        .map(drop)
}

/// Receives what is waiting, a datagram or GRO batch into each buffer, and returns their lengths.
pub fn receive_batches<const N: usize>(
    socket: &UdpSocket,
    buffers: &mut [[u8; BATCH_ROOM]; N],
) -> io::Result<impl Iterator<Item = usize> + use<N>> {
    // SAFETY: zeros are a valid `mmsghdr`.
    let mut messages: [libc::mmsghdr; N] = unsafe { mem::zeroed() };
    let mut buffers = buffers.each_mut().map(|buffer| IoSliceMut::new(buffer));
    for (message, buffer) in messages.iter_mut().zip(&mut buffers) {
        (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (ptr::from_mut(buffer).cast(), 1);
    }
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT as _);
    // SAFETY: each message points to a buffer that is borrowed for the call; an `IoSliceMut` is an `iovec`.
    let count =
        match check(unsafe { libc::recvmmsg(fd, messages.as_mut_ptr(), N as _, flags, ptr::null_mut()) }) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            result => result?,
        };
    Ok(messages.into_iter().take(count).map(|message| message.msg_len as usize))
}

fn check(result: libc::c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
