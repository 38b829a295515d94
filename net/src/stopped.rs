//! Finding out whether the process of another device on this host is stopped, by a signal or a debugger.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sharing::range::range_of;
use crate::{Port, Private, lock};

/// How long a process's state is cached. Thousands of QPs may time out together, and one read of `/proc` serves them
/// all.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// How long a range of QP numbers is taken to keep its owner. Each look-up leaves a connection in the owner's backlog.
const OWNER_LIFETIME: Duration = Duration::from_secs(5);
/// A process that has resumed still counts as stopped for this long, in which it can work off the packets that have
/// queued.
const RESUMING: Duration = Duration::from_millis(500);

pub struct StoppedNeighbours {
    port: Arc<Port>,
    by_range: Mutex<HashMap<u16, Neighbour>>,
}

struct Neighbour {
    /// None if the range has no owner, or one in another PID namespace.
    pid: Option<i32>,
    found_at: Instant,
    looked_at: Instant,
    is_stopped: bool,
    resumed_at: Option<Instant>,
}

impl StoppedNeighbours {
    pub fn new(port: Arc<Port>) -> Self {
        Self { port, by_range: Mutex::default() }
    }

    /// Whether the QP `qp` at `address` belongs to a stopped process of this host.
    pub fn contains(&self, address: IpAddr, qp: u32) -> bool {
        if !self.port.is_local(address) {
            return false;
        }
        let (range, now, mut all) = (range_of(qp), Instant::now(), lock(&self.by_range));
        if all.get(&range).is_some_and(|known| known.is_outdated(now)) {
            all.remove(&range);
        }
        let neighbour = all.entry(range).or_insert_with(|| {
            let pid = self.port.member.owner_of(range);
            let is_stopped = pid.and_then(is_stopped) == Some(true);
            Neighbour { pid, found_at: now, looked_at: now, is_stopped, resumed_at: None }
        });
        neighbour.look(now);
        neighbour.is_stopped || neighbour.resumed_at.is_some()
    }
}

impl Neighbour {
    fn is_outdated(&self, now: Instant) -> bool {
        let lifetime = if self.pid.is_some() { OWNER_LIFETIME } else { LOOK_INTERVAL };
        !self.is_stopped && self.resumed_at.is_none() && now - self.found_at >= lifetime
    }

    fn look(&mut self, now: Instant) {
        if now - self.looked_at >= LOOK_INTERVAL {
            let state = self.pid.and_then(is_stopped);
            self.resumed_at = match state {
                Some(false) if self.is_stopped => Some(now),
                Some(false) => self.resumed_at.filter(|&at| now - at < RESUMING),
                _ => None,
            };
            (self.looked_at, self.is_stopped) = (now, state == Some(true));
        }
    }
}

/// Returns `None` if the process has gone or cannot be seen.
fn is_stopped(pid: i32) -> Option<bool> {
    let mut stat = Vec::new();
    Private::open(|| File::open(format!("/proc/{pid}/stat"))).ok()?.read_to_end(&mut stat).ok()?;
    // The state follows the program's name, which is in parentheses and may hold any character.
    let state = stat.get(stat.iter().rposition(|&byte| byte == b')')? + 2)?;
    Some(state.eq_ignore_ascii_case(&b't'))
}
