//! Times and sizes, as people write them.

use std::time::Duration;

const TIMES: [(&str, f64); 6] =
    [("ms", 1e-3), ("", 1.0), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
const SIZES: [(&str, f64); 11] = [
    ("", 1.0),
    ("b", 1.0),
    ("k", 1e3),
    ("kb", 1e3),
    ("m", 1e6),
    ("mb", 1e6),
    ("g", 1e9),
    ("gb", 1e9),
    ("kib", 1024.0),
    ("mib", 1024.0 * 1024.0),
    ("gib", 1024.0 * 1024.0 * 1024.0),
];

fn parse(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some(number.trim().parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1)
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = parse(text, &TIMES).filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a time from 100ms to 24h, such as 60s or 5m")
}

pub fn size(text: &str) -> Option<u64> {
    parse(text, &SIZES).filter(|&bytes| bytes >= 1.0).map(|bytes| bytes as u64)
}

pub fn bytes(count: u64) -> String {
    let unit =
        [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter().find(|unit| count as f64 >= unit.0);
    unit.map_or_else(|| format!("{count} B"), |(size, name)| format!("{:.1} {name}", count as f64 / size))
}

#[test]
fn quantities_are_read_as_people_type_them() {
    assert_eq!([" 90 S\r", "1.5m", "90", "90000ms"].map(time), [Ok(Duration::from_secs(90)); 4]);
    assert!(["0", "-1s", "s", "5 parsecs", "25h", "NaN"].map(time).iter().all(Result::is_err));
    assert_eq!(
        ["2 KiB", "1.5mb", "7", "0", "1x"].map(size),
        [Some(2048), Some(1_500_000), Some(7), None, None]
    );
}
