//! Tells the user why the kernel does not take packets, once for each destination and cause.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{ProcessStatic, Route, lock};

/// A cause that has stayed away for this long is reported again.
const QUIET_PERIOD: Duration = Duration::from_secs(600);
/// One firewall rule can refuse a thousand peers, so only this many destinations are reported for each error.
const MAX_LINES_A_CAUSE: usize = 8;

/// When each error was last seen on each destination that has been reported.
#[derive(Default)]
struct Reported(HashMap<Option<i32>, HashMap<IpAddr, Instant>>);

impl Reported {
    fn should_report(&mut self, errno: Option<i32>, destination: IpAddr, now: Instant) -> bool {
        let seen = self.0.entry(errno).or_default();
        seen.retain(|_, at| now.duration_since(*at) < QUIET_PERIOD);
        (seen.len() < MAX_LINES_A_CAUSE || seen.contains_key(&destination))
            && seen.insert(destination, now).is_none()
    }
}

/// Every lane of every device meets the same refusals, so the record is the process's.
static REPORTED: ProcessStatic<Mutex<Reported>> = ProcessStatic::new();

fn should_report(error: &io::Error, destination: IpAddr) -> bool {
    lock(REPORTED.get()).should_report(error.raw_os_error(), destination, Instant::now())
}

pub(super) fn report(route: &Route, port: u16, error: &io::Error) {
    let Route { source, destination, .. } = *route;
    if !should_report(error, destination) {
        return;
    }
    let advice = match error.raw_os_error() {
        Some(libc::EPERM) => format!(": this host's firewall must let UDP out to port {port}"),
        Some(libc::EAGAIN) => ": the send buffer stays full".into(),
        // The last two are what `prohibit` and `blackhole` routes return.
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::EACCES | libc::EINVAL) => {
            format!(": check the link, and `ip route get {destination} from {source}`")
        }
        _ => String::new(),
    };
    tracing::warn!("cannot send from {source} to {destination}: {error}{advice}");
}

pub(super) fn report_gso(destination: IpAddr, error: &io::Error) {
    // The refusal of a batch has the same error numbers as that of a single datagram, and is another cause.
    if should_report(&io::ErrorKind::Unsupported.into(), destination) {
        tracing::warn!(%error, "the route to {destination} refuses GSO: sending its datagrams one by one");
    }
}

#[test]
fn a_refusal_should_report_once_and_again_after_a_quiet_period() {
    let (mut reported, start) = (Reported::default(), Instant::now());
    let mut news = |errno, periods: f32| {
        let now = start + QUIET_PERIOD.mul_f32(periods);
        (0..100).filter(|&host| reported.should_report(Some(errno), [10, 0, 0, host].into(), now)).count()
    };
    let lines = [news(1, 0.0), news(1, 0.9), news(2, 0.9), news(1, 1.8), news(1, 2.9)];
    assert_eq!(lines, [MAX_LINES_A_CAUSE, 0, MAX_LINES_A_CAUSE, 0, MAX_LINES_A_CAUSE]);
}
