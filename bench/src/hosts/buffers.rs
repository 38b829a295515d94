//! Limits socket buffers as an untuned host does.
//!
//! `rmem_max` and `wmem_max` are machine-wide, and no namespace can lower them. So a seccomp filter passes
//! each `setsockopt` of a buffer size to a supervisor thread, which repeats the call on the program's socket
//! with the size capped.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::os::seccomp::{Listener, Request};
use crate::procfs::read;

/// Caps the socket buffers of this thread, and of its future threads and children, at `bytes`.
pub fn cap(bytes: u32) -> Result<()> {
    // The kernel doubles the size that it is asked for.
    let most = bytes / 2;
    let is_low =
        |limit| read(format!("/proc/sys/net/core/{limit}")).parse().is_ok_and(|own: u32| own <= most);
    if is_low("rmem_max") && is_low("wmem_max") {
        return Ok(());
    }
    // The supervisor starts before the filter is installed, so that its own calls are not filtered.
    let (sender, receiver) = mpsc::channel::<Listener>();
    thread::Builder::new().name("buffers".to_owned()).spawn(move || {
        let Ok(listener) = receiver.recv() else { return };
        while let Some(request) = listener.next() {
            listener.answer(&request, perform(&request, most));
        }
    })?;
    let listener = Listener::install()
        .context("cannot limit socket buffers with seccomp: add buffers=host to the link")?;
    Ok(sender.send(listener)?)
}

fn perform(request: &Request, most: u32) -> io::Result<()> {
    let mut size = [0; 4];
    File::open(format!("/proc/{}/mem", request.thread))?.read_exact_at(&mut size, request.value_address)?;
    let (socket, size) = (socket_of(request)?, u32::from_ne_bytes(size).min(most) as usize);
    Ok(match request.option {
        libc::SO_RCVBUF => set_socket_recv_buffer_size(socket, size),
        _ => set_socket_send_buffer_size(socket, size),
    }?)
}

fn socket_of(request: &Request) -> io::Result<OwnedFd> {
    let status = read(format!("/proc/{}/status", request.thread));
    let process =
        status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("Tgid:")?.trim().parse().ok()?));
    let process = pidfd_open(process.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())?;
    Ok(pidfd_getfd(process, request.descriptor, PidfdGetfdFlags::empty())?)
}
