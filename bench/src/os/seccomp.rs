//! A seccomp filter that passes `setsockopt` of `SO_RCVBUF` and `SO_SNDBUF` to a supervisor. It is no
//! sandbox.

use std::io;
use std::mem::{self, offset_of};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::{seccomp_data, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use super::check;

pub struct Listener(OwnedFd);

/// An intercepted `setsockopt` call, which is blocked until it is answered.
pub struct Request {
    id: u64,
    pub thread: u32,
    pub descriptor: i32,
    pub option: i32,
    pub value_address: u64,
}

impl Listener {
    /// Filters the calling thread, and the threads and processes that it starts from now on.
    pub fn install() -> io::Result<Self> {
        let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0);
        let low_half = if cfg!(target_endian = "big") { 4 } else { 0 };
        let load_argument = |index: usize| load(offset_of!(seccomp_data, args) + 8 * index + low_half);
        // Skips `equal` instructions if the loaded word equals `value`, and `other` instructions if not.
        let skip = |value: i32, equal, other| step(libc::BPF_JMP | libc::BPF_JEQ, value as u32, equal, other);
        let mut steps = [
            load(offset_of!(seccomp_data, nr)),
            skip(libc::SYS_setsockopt as i32, 0, 6),
            load_argument(1),
            skip(libc::SOL_SOCKET, 0, 4),
            load_argument(2),
            skip(libc::SO_RCVBUF, 1, 0),
            skip(libc::SO_SNDBUF, 0, 1),
            step(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
            step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // Some kernels would otherwise slow a filtered program down with mitigations.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the program outlives the call, which returns a new descriptor.
        unsafe {
            let result =
                libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program);
            Ok(Self(OwnedFd::from_raw_fd(check(result as i32)? as i32)))
        }
    }

    /// Waits for a request. Returns `None` once every filtered thread has ended.
    pub fn next(&self) -> Option<Request> {
        loop {
            let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
            if poll(&mut watched, None).is_ok() && watched[0].revents().contains(PollFlags::HUP) {
                return None;
            }
            if !watched[0].revents().contains(PollFlags::IN) {
                continue;
            }
            // SAFETY: zeros are a valid `seccomp_notif`, and the kernel demands them.
            let mut notice: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: this request fills a `seccomp_notif`. It fails if the caller was interrupted meanwhile.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) }
                == 0
            {
                let [descriptor, _, option, value_address, ..] = notice.data.args;
                let (descriptor, option) = (descriptor as i32, option as i32);
                return Some(Request {
                    id: notice.id,
                    thread: notice.pid,
                    descriptor,
                    option,
                    value_address,
                });
            }
        }
    }

    /// Makes the intercepted call return `result`. This fails harmlessly if the caller has exited.
    pub fn answer(&self, request: &Request, result: io::Result<()>) {
        let error = result.err().map_or(0, |error| -error.raw_os_error().unwrap_or(libc::EFAULT));
        let mut response = libc::seccomp_notif_resp { id: request.id, val: 0, error, flags: 0 };
        // SAFETY: this request reads a `seccomp_notif_resp`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response) };
    }
}
