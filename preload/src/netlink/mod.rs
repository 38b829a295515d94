//! `NETLINK_RDMA`, by which iproute2's `rdma` asks for the devices.
//!
//! The program gets a `NETLINK_USERSOCK` socket instead, on which binding, options and receiving need no help. The
//! kernel does not listen on that protocol and refuses each request, which this module then answers.

mod devices;
mod message;
mod resources;

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::panic::AssertUnwindSafe;
use std::{io, ptr, slice};

use libc::{iovec, msghdr, sockaddr, sockaddr_nl, socklen_t};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use crate::unnoticed;

// Each send goes to the kernel first. That keeps other sockets fast, and has the kernel check the pointers.
interpose! {
    socket: fn(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        let is_rdma = (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
        next(domain, kind, if is_rdma { libc::NETLINK_USERSOCK } else { protocol })
    };
    send: fn(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize = |next| {
        match next(fd, bytes, len, flags) {
            -1 if was_refused() => answer(fd, &[iovec { iov_base: bytes, iov_len: len }], ptr::null(), 0),
            sent => sent,
        }
    };
    sendto: fn(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t)
        -> isize = |next| {
        match next(fd, bytes, len, flags, to, to_len) {
            -1 if was_refused() => answer(fd, &[iovec { iov_base: bytes, iov_len: len }], to, to_len),
            sent => sent,
        }
    };
    sendmsg: fn(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |next| {
        match next(fd, message, flags) {
            -1 if was_refused() && (*message).msg_iovlen != 0 => {
                let msghdr { msg_iov, msg_iovlen, msg_name, msg_namelen, .. } = *message;
                answer(fd, slice::from_raw_parts(msg_iov, msg_iovlen), msg_name.cast(), msg_namelen)
            }
            sent => sent,
        }
    };
}

fn was_refused() -> bool {
    io::Error::last_os_error().raw_os_error() == Some(libc::ECONNREFUSED)
}

/// Answers a refused send if it is an RDMA request to the kernel. Returns its length if so, and otherwise -1.
///
/// # Safety
/// The arguments must be those of a send that has failed with `ECONNREFUSED`.
#[cold]
unsafe fn answer(fd: c_int, parts: &[iovec], to: *const sockaddr, to_len: socklen_t) -> isize {
    // SAFETY: the kernel has accepted the descriptor and the address. Netlink copies the data before it refuses.
    let work = || unsafe {
        let socket = BorrowedFd::borrow_raw(fd);
        let asker = SocketAddrNetlink::try_from(net::getsockname(socket).ok()?).ok()?;
        sockopt::socket_protocol(socket).ok().filter(|&protocol| protocol == Some(netlink::USERSOCK))?;
        let destination = if to.is_null() || to_len == 0 {
            SocketAddrNetlink::try_from(net::getpeername(socket).ok()??).ok()?
        } else {
            let to = to.cast::<sockaddr_nl>().read_unaligned();
            SocketAddrNetlink::new(to.nl_pid, to.nl_groups)
        };
        if (destination.pid(), destination.groups()) != (0, 0) {
            return None;
        }
        let parts = parts.iter().filter(|part| part.iov_len != 0);
        let bytes: Vec<u8> = parts
            .flat_map(|part| slice::from_raw_parts(part.iov_base.cast(), part.iov_len))
            .copied()
            .collect();
        let request = message::Request::parse(&bytes, asker.pid())?;
        deliver(request.reply(devices::answer(&request)), asker).ok()?;
        Some(bytes.len() as isize)
    };
    unnoticed(AssertUnwindSafe(work)).flatten().unwrap_or(-1)
}

/// Sends the reply. If it overflows the asker's socket, a thread sends the rest, and ends when that has been read or the
/// socket is closed.
fn deliver(messages: Vec<Vec<u8>>, asker: SocketAddrNetlink) -> io::Result<()> {
    let sender = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::USERSOCK),
    )?;
    let send = move |message: &[u8], flags| net::sendto(&sender, message, flags, &asker).is_ok();
    let sent = messages.iter().take_while(|message| send(message, SendFlags::DONTWAIT)).count();
    if sent < messages.len() {
        let rest = move || _ = messages[sent..].iter().all(|message| send(message, SendFlags::empty()));
        urxe_runtime::os::spawn("urxe-netlink", rest)?;
    }
    Ok(())
}
