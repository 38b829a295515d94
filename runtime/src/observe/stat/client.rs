//! The client side: finds the devices that this user may query, and queries them in parallel.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use urxe_net::peer_credentials;

use super::{NAME_PREFIX, ROOT, Report, Request, Status, own_uid, program};
use crate::Faults;

/// How often to check whether a silent process is stopped. It is given up after `LOOKS` checks.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const LOOKS: u32 = 30;
const AT_ONCE: usize = 128;

/// Chooses processes by their ids.
type Wanted<'a> = &'a (dyn Fn(u32) -> bool + Sync);

/// A device's listening socket. Anyone can bind any abstract name, so only the peer credentials of a
/// connection prove who owns it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listener {
    /// In the process's own PID namespace.
    pub pid: u32,
    pub device: String,
    user: u32,
    name: String,
}

/// Lists this user's devices in this network namespace, or every user's for root.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let sockets = fs::read("/proc/net/unix")?;
    let (sockets, prefix) = (String::from_utf8_lossy(&sockets), format!(" @{NAME_PREFIX}"));
    let parse = |name: &str| {
        let mut parts = name.split('/');
        let (user, pid, device) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?);
        Some(Listener { pid, device: device.into(), user, name: format!("{NAME_PREFIX}{name}") })
    };
    // Accepted connections appear under their listener's name too, so remove duplicates.
    let all: BTreeSet<_> = sockets.lines().filter_map(|line| parse(line.split_once(&prefix)?.1)).collect();
    Ok(all.into_iter().filter(|listener| [listener.user, ROOT].contains(&own_uid())).collect())
}

/// A report for each of the [`listeners`], in the order of process ids.
pub fn reports() -> io::Result<Vec<Report>> {
    reports_of(&|_| true)
}

/// Like [`reports`], but only for the `wanted` processes. Others are not waited for.
pub fn reports_of(wanted: Wanted<'_>) -> io::Result<Vec<Report>> {
    ask_all(None, wanted)
}

pub fn reports_with_resources() -> io::Result<Vec<Report>> {
    ask_all(Some(&Request::Resources), &|_| true)
}

pub fn reports_with_history(wanted: Wanted<'_>) -> io::Result<Vec<Report>> {
    ask_all(Some(&Request::History), wanted)
}

fn ask_all(request: Option<&Request>, wanted: Wanted<'_>) -> io::Result<Vec<Report>> {
    let mut reports = Vec::new();
    for listeners in listeners()?.chunks(AT_ONCE) {
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                listeners.iter().map(|it| scope.spawn(move || it.ask(request, wanted))).collect();
            threads.into_iter().try_for_each(|thread| {
                reports.extend(thread.join().map_err(|_| io::Error::other("a reader has failed"))??);
                io::Result::Ok(())
            })
        })?;
    }
    reports.sort_by(|a, b| (a.pid, &a.name).cmp(&(b.pid, &b.name)));
    Ok(reports)
}

enum Connection {
    /// With the process's id in this PID namespace, if it has one.
    Open(UnixStream, Option<u32>),
    /// The listener's backlog is full of earlier clients, so the process is not answering.
    Full,
    /// The device has closed, or the socket belongs to another user than its name claims.
    None,
}

impl Listener {
    /// Returns true if the socket belongs to the process that has `pid` in this PID namespace.
    pub fn is_of(&self, pid: u32) -> io::Result<bool> {
        Ok(match self.connect()? {
            Connection::Open(_, found) => found == Some(pid),
            Connection::Full => self.pid == pid && self.is_users(),
            Connection::None => false,
        })
    }

    /// Replaces the device's faults, and returns its report from afterwards, or `None` if it has closed.
    pub fn set_faults(&self, faults: &Faults) -> io::Result<Option<Report>> {
        self.ask(Some(&Request::Faults(faults.to_string())), &|_| true)
    }

    fn is_users(&self) -> bool {
        status_word(self.pid, "Uid:", 1) == Some(self.user.to_string())
    }

    fn connect(&self) -> io::Result<Connection> {
        let Ok(address) = SocketAddrUnix::new_abstract_name(self.name.as_bytes()) else {
            return Ok(Connection::None);
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
        match net::connect(&socket, &address) {
            Ok(()) => {}
            Err(Errno::AGAIN) => return Ok(Connection::Full),
            Err(_) => return Ok(Connection::None),
        }
        let peer = peer_credentials(&socket)?;
        let pid = u32::try_from(peer.pid).ok().filter(|&pid| pid != 0);
        Ok(if peer.uid == self.user { Connection::Open(socket, pid) } else { Connection::None })
    }

    fn ask(&self, request: Option<&Request>, wanted: Wanted<'_>) -> io::Result<Option<Report>> {
        let silent = |pid| {
            let status = if is_stopped(pid) { Status::Stopped } else { Status::Unresponsive };
            Report { pid, program: program(pid), name: self.device.clone(), status, details: None }
        };
        let (socket, pid) = match self.connect()? {
            Connection::Open(socket, pid) if wanted(pid.unwrap_or(self.pid)) => (socket, pid),
            Connection::Full if wanted(self.pid) && self.is_users() => return Ok(Some(silent(self.pid))),
            _ => return Ok(None),
        };
        // A new socket's buffer holds any request. If the device has closed, reading finds that.
        if let Some(request) = request {
            let _ = net::send(&socket, &serde_json::to_vec(request)?, SendFlags::NOSIGNAL);
        }
        let _ = socket.shutdown(Shutdown::Write);
        Ok(match read(socket, || pid.is_some_and(is_stopped))? {
            None => Some(silent(pid.unwrap_or(0))),
            Some(json) => match serde_json::from_slice::<Report>(&json) {
                Ok(report) => Some(Report { pid: pid.unwrap_or(report.pid), ..report }),
                Err(error) if error.is_eof() => None,
                Err(_) => Some(silent(pid.unwrap_or(0))),
            },
        })
    }
}

/// Reads to the end of the stream. Returns `None` if the process stops answering first.
fn read(mut socket: UnixStream, is_hopeless: impl Fn() -> bool) -> io::Result<Option<Vec<u8>>> {
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(LOOK_INTERVAL))?;
    let mut json = Vec::new();
    for _ in 0..LOOKS {
        match socket.read_to_end(&mut json) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && is_hopeless() => break,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return Ok(Some(json)),
        }
    }
    Ok(None)
}

/// Returns word `index` of the line in `/proc/PID/status` that starts with `line`.
fn status_word(pid: u32, line: &str, index: usize) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|text| text.strip_prefix(line))?.split_whitespace().nth(index).map(String::from)
}

fn is_stopped(pid: u32) -> bool {
    status_word(pid, "State:", 0).is_some_and(|state| state.eq_ignore_ascii_case("t"))
}
