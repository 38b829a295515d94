//! The reader's side: finds this user's devices, and asks them all at once.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use urxe_net::peer_credentials;

use super::{Report, Status, name_prefix, own_uid, program};

/// How often to look whether a silent process is stopped, and how many times before giving up on it.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const LOOKS: u32 = 30;
const AT_ONCE: usize = 128;

/// A report for each device that this user has open in this network namespace, in the order of process ids.
pub fn reports() -> io::Result<Vec<Report>> {
    let sockets = fs::read("/proc/net/unix")?;
    let (sockets, prefix) = (String::from_utf8_lossy(&sockets), format!(" @{}", name_prefix()));
    // Connections show their listener's name too.
    let names: BTreeSet<_> = sockets.lines().filter_map(|line| Some(line.split_once(&prefix)?.1)).collect();
    let mut reports = Vec::new();
    for names in Vec::from_iter(names).chunks(AT_ONCE) {
        std::thread::scope(|scope| {
            let threads: Vec<_> = names.iter().map(|name| scope.spawn(|| ask(name))).collect();
            threads.into_iter().try_for_each(|thread| {
                reports.extend(thread.join().map_err(|_| io::Error::other("a reader has failed"))??);
                io::Result::Ok(())
            })
        })?;
    }
    reports.sort_by(|a, b| (a.pid, &a.name).cmp(&(b.pid, &b.name)));
    Ok(reports)
}

/// `None` if the device has closed meanwhile, or is not one of this user's: anyone may bind any name.
fn ask(name: &str) -> io::Result<Option<Report>> {
    let mut parts = name.split('/');
    let (Some(Ok(named_pid)), Some(device)) = (parts.next().map(str::parse), parts.next()) else {
        return Ok(None);
    };
    let silent = |pid| {
        let status = if is_stopped(pid) { Status::Stopped } else { Status::Unresponsive };
        Report { pid, program: program(pid), name: device.into(), status, details: None }
    };
    let Ok(address) = SocketAddrUnix::new_abstract_name((name_prefix() + name).as_bytes()) else {
        return Ok(None);
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
    match net::connect(&socket, &address) {
        Ok(()) => {}
        // Its backlog is full of earlier readers.
        Err(Errno::AGAIN) => return Ok(is_ours(named_pid).then(|| silent(named_pid))),
        Err(_) => return Ok(None),
    }
    let peer = peer_credentials(&socket)?;
    if peer.uid != own_uid() {
        return Ok(None);
    }
    // The kernel gives the id as this PID namespace has it, or zero if it has none.
    let pid = u32::try_from(peer.pid).ok().filter(|&pid| pid != 0);
    Ok(match read(socket, || pid.is_some_and(is_stopped))? {
        None => Some(silent(pid.unwrap_or(0))),
        Some(json) => match serde_json::from_slice::<Report>(&json) {
            Ok(report) => Some(Report { pid: pid.unwrap_or(report.pid), ..report }),
            Err(error) if error.is_eof() => None,
            Err(_) => Some(silent(pid.unwrap_or(0))),
        },
    })
}

/// All that comes, or `None` if it stops coming.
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

/// The word at `index` of a line in the status of a process.
fn status_word(pid: u32, line: &str, index: usize) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|text| text.strip_prefix(line))?.split_whitespace().nth(index).map(String::from)
}

fn is_stopped(pid: u32) -> bool {
    status_word(pid, "State:", 0).is_some_and(|state| state.eq_ignore_ascii_case("t"))
}

fn is_ours(pid: u32) -> bool {
    status_word(pid, "Uid:", 1) == Some(own_uid().to_string())
}
