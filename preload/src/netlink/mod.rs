//! `NETLINK_RDMA`, by which iproute2's `rdma` asks for the devices.
//!
//! The program gets a `NETLINK_USERSOCK` socket instead, on which binding, options and receiving work
//! as they are. No kernel listens on that protocol, so what is sent to the kernel is ours to answer.

mod devices;
mod message;
mod resources;

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::{io, slice};

use libc::{sockaddr, sockaddr_nl, socklen_t};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use crate::loader::Next;
use crate::{missing, unnoticed};

#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    static NEXT: Next = Next::new("socket\0");
    let is_rdma = (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
    // SAFETY: the next function has this type.
    match unsafe { NEXT.get::<extern "C" fn(c_int, c_int, c_int) -> c_int>() } {
        Some(next) => next(domain, kind, if is_rdma { libc::NETLINK_USERSOCK } else { protocol }),
        None => missing(),
    }
}

type SendTo =
    unsafe extern "C-unwind" fn(c_int, *const c_void, usize, c_int, *const sockaddr, socklen_t) -> isize;

/// It is a cancellation point, from which a thread unwinds. The kernel has its say first, which checks the pointers.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendto(
    fd: c_int,
    bytes: *const c_void,
    len: usize,
    flags: c_int,
    to: *const sockaddr,
    to_len: socklen_t,
) -> isize {
    static NEXT: Next = Next::new("sendto\0");
    // SAFETY: the next function has this type. A send that is refused has had valid arguments.
    unsafe {
        let Some(next) = NEXT.get::<SendTo>() else { return missing::<c_int>() as isize };
        let sent = next(fd, bytes, len, flags, to, to_len);
        if sent >= 0 || *libc::__errno_location() != libc::ECONNREFUSED || !is_kernel(to, to_len) || len == 0
        {
            return sent;
        }
        if take(BorrowedFd::borrow_raw(fd), slice::from_raw_parts(bytes.cast(), len)) {
            len as isize
        } else {
            sent
        }
    }
}

/// # Safety
/// `address` must be null or have `len` bytes.
unsafe fn is_kernel(address: *const sockaddr, len: socklen_t) -> bool {
    // SAFETY: the caller's promise.
    let read = || unsafe { address.cast::<sockaddr_nl>().read_unaligned() };
    let address = (!address.is_null() && len as usize >= size_of::<sockaddr_nl>()).then(read);
    address.is_some_and(|to| (to.nl_family.into(), to.nl_pid, to.nl_groups) == (libc::AF_NETLINK, 0, 0))
}

/// Gives whether `request` is one of RDMA's, whose answer is on its way.
#[cold]
fn take(socket: BorrowedFd<'_>, request: &[u8]) -> bool {
    let answer = || {
        sockopt::socket_protocol(socket).ok().filter(|&protocol| protocol == Some(netlink::USERSOCK))?;
        let asker = SocketAddrNetlink::try_from(net::getsockname(socket).ok()?).ok()?;
        let request = message::Request::parse(request, asker.pid())?;
        deliver(request.reply(devices::answer(&request)), asker).ok()
    };
    unnoticed(answer).flatten().is_some()
}

/// What the asker has no room for yet is left to a thread, which ends once that has been read or the socket closed.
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
