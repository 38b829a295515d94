//! The standard rows, and how a command line chooses among them.

use anyhow::Result;

use super::row::Row;

const QUICK: &str = "write-bw-64K read-bw-64K send-bw-64K write-bw-64 send-lat-2 write-lat-2";
const PROGRAMS: &str = "ucx-lat-8 ucx-bw-1M fabric-lat-64 qperf-lat-2 iscsi-read-4K
    epoll-send-1 epoll-send-50 epoll-write-1 epoll-write-50";
const SIZES: &str = "write-bw-2K write-bw-4K write-bw-8K write-bw-16K write-bw-32K write-bw-64K write-bw-128K
    write-bw-256K write-bw-512K write-bw-1M read-bw-2K read-bw-4K read-bw-8K read-bw-16K read-bw-32K read-bw-64K
    read-bw-128K read-bw-256K read-bw-512K read-bw-1M";
const SMALL: &str = "send-bw-64-uc send-bw-64-ud send-lat-2";
const REORDERING: &str = "write-bw-64K-jitter write-bw-64K-reorder read-bw-64K-jitter read-bw-64K-reorder";
/// The default rows on emulated links.
const ON_LINKS: &str = "write-bw-1M read-bw-1M";
const MIDDLEWARE: &str = "ucx-bw-1M iscsi-read-128K";
const MOONCAKE: &str = "mooncake-write-64M mooncake-read-64M";
const VALKEY: &str = "valkey-set-1 valkey-set-50 valkey-set-500";
const INCAST: &str = "incast-8 incast-32";
const REST: &str = "send-bw-1M write-bw-2 write-bw-1K write-bw-8M read-bw-2 read-bw-64 read-bw-8M send-bw-2
    send-bw-64 send-bw-4K send-bw-8M atomic-bw-8 read-lat-2 atomic-lat-8 send-lat-4K send-lat-64K write-bw-64K-q16
    write-bw-64K-q128 write-bw-64K-q1024 send-bw-64K-x4 send-lat-2-x4 idle-10000 cq-16 threads-2";
const STANDARD: &[&str] = &[QUICK, PROGRAMS, SIZES, SMALL, REORDERING, REST];

fn set(pattern: &str) -> Option<&'static [&'static str]> {
    match &*pattern.trim().to_lowercase() {
        "summary" => Some(&[PROGRAMS, SIZES, SMALL]),
        "programs" => Some(&[PROGRAMS]),
        "sizes" => Some(&[SIZES]),
        "reordering" => Some(&[REORDERING]),
        "middleware" => Some(&[MIDDLEWARE]),
        "mooncake" => Some(&[MOONCAKE]),
        "valkey" => Some(&[VALKEY]),
        "incast" => Some(&[INCAST]),
        _ => None,
    }
}

pub fn is_set(pattern: &str) -> bool {
    set(pattern).is_some()
}

/// The rows that `patterns` name: each is a set, a row's whole name, or part of the names of standard rows.
pub fn rows(patterns: &[String], quick: bool, on_links: bool) -> Result<Vec<Row>> {
    let standard = parse(if quick { &[QUICK] } else { STANDARD })?;
    if patterns.is_empty() {
        return if on_links { parse(&[ON_LINKS]) } else { Ok(standard) };
    }
    let lists =
        patterns.iter().map(|pattern| set(pattern).map_or_else(|| matching(pattern, &standard), parse));
    Ok(lists.collect::<Result<Vec<_>>>()?.concat())
}

fn matching(pattern: &str, standard: &[Row]) -> Result<Vec<Row>> {
    let part = pattern.trim().to_lowercase();
    let matches = standard.iter().copied().filter(|row| row.to_string().to_lowercase().contains(&part));
    match (pattern.parse(), Vec::from_iter(matches)) {
        (Ok(row), _) => Ok(vec![row]),
        (Err(error), matches) if matches.is_empty() => Err(error),
        (Err(_), matches) => Ok(matches),
    }
}

fn parse(lists: &[&str]) -> Result<Vec<Row>> {
    lists.iter().flat_map(|list| list.split_whitespace()).map(str::parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(patterns: &[&str]) -> Vec<String> {
        let patterns: Vec<_> = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        rows(&patterns, false, false).unwrap().into_iter().map(String::from).collect()
    }

    #[test]
    fn a_row_prints_as_its_name() {
        assert_eq!(names(&[]), Vec::from_iter(STANDARD.join(" ").split_whitespace()));
    }

    #[test]
    fn a_whole_name_is_one_row_and_a_part_is_every_standard_row_with_it() {
        assert_eq!(names(&["write-bw-64"]), ["write-bw-64"]);
        assert_eq!(names(&[" Read-BW-2048-x2-q3 "]), ["read-bw-2K-q3-x2"]);
        assert_eq!(names(&["ATOMIC"]), ["atomic-bw-8", "atomic-lat-8"]);
        assert_eq!(names(&[" Reordering"]).join(" "), REORDERING);
    }
}
