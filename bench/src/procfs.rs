//! Reads the machine's state from `/proc` and `/sys`.

use std::fs;
use std::path::Path;

/// Returns a file's trimmed contents, or an empty string if it cannot be read.
pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// Returns true if a TCP socket listens on `port` in the calling thread's network namespace.
pub fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let tables = ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"].map(read);
    tables.iter().flat_map(|table| table.lines()).any(|socket| {
        let mut fields = socket.split_whitespace();
        fields.nth(1).is_some_and(|local| local.ends_with(&suffix)) && fields.nth(1) == Some(LISTEN)
    })
}

/// The sum of user, nice, system, irq and softirq time over all cores.
pub fn busy_seconds() -> f64 {
    let stat = read("/proc/stat");
    let fields = stat.split_whitespace().take(8).enumerate();
    let busy = fields.filter(|(index, _)| matches!(index, 1..=3 | 6 | 7));
    let ticks: f64 = busy.filter_map(|(_, ticks)| ticks.parse::<f64>().ok()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}
