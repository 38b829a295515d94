//! Finding the `URXE_` variables that nothing reads, since a misspelt one would be ignored in silence.

use std::ffi::OsString;
use std::{env, fmt};

/// Lists the unknown variables that the command has named, so that each process need not name them again.
pub const NAMED: &str = "URXE_UNKNOWN";

const PREFIX: &str = "URXE_";
/// The names after the prefix.
const SETTINGS: &[&str] = &[
    "DEVICES",
    "FAULT",
    "GUARD_MEMORY",
    "HISTORY",
    "IO",
    "LINK_LAYER",
    "LOG",
    "NAME",
    "NETDEV",
    "NO_GSO",
    "PCAP",
    "SEED",
    "STRICT",
    "UDP_PORT",
    "WORST_CASE",
];
/// What the command passes to the library, and what the project's scripts and CI recipes read.
const OTHERS: &[&str] =
    &["JOURNAL", "JOURNAL_HISTORY", "STREAMS", "UNKNOWN", "BINARY", "GIT", "TEST_BINARY", "TEST_RDMA_CORE"];

pub struct Unknown {
    name: String,
    nearest: &'static str,
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, nearest } = self;
        write!(f, "{} is no setting, and is ignored; the nearest is {PREFIX}{nearest}", name.escape_debug())
    }
}

/// Returns those that have not been named yet.
pub fn unknown_in_environment() -> Vec<Unknown> {
    unknown(env::vars_os().map(|(name, _)| name), &env::var(NAMED).unwrap_or_default())
}

/// Returns the value for [`NAMED`] once `more` have been named too.
pub fn named_with(more: &[Unknown]) -> String {
    let names = env::var(NAMED).ok().into_iter().chain(more.iter().map(|unknown| unknown.name.clone()));
    names.collect::<Vec<_>>().join(",")
}

pub(crate) fn unknown(names: impl IntoIterator<Item = OsString>, named: &str) -> Vec<Unknown> {
    let examine = |name: OsString| {
        let name = name.to_string_lossy().into_owned();
        let capitals = name.to_ascii_uppercase();
        let rest = capitals.strip_prefix(PREFIX)?;
        let is_known = name == capitals && (SETTINGS.contains(&rest) || OTHERS.contains(&rest));
        if is_known || named.split(',').any(|old| old == name) {
            return None;
        }
        let distance = |known: &&&str| {
            let is_part = rest.len() > 2 && (known.contains(rest) || rest.starts_with(**known));
            (!is_part, strsim::osa_distance(rest, known))
        };
        Some(Unknown { nearest: SETTINGS.iter().min_by_key(distance)?, name })
    };
    names.into_iter().filter_map(examine).collect()
}

#[test]
fn an_unknown_variable_gets_the_nearest_known_one() {
    let names = ["URXE_FAULTS", "URXE_PORT", "urxe_seed", "URXE_STRCIT", "URXE_LOG", "PATH", "URXE_TOLD"];
    let found = unknown(names.map(OsString::from), "URXE_TOLD");
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.nearest)), ["FAULT", "UDP_PORT", "SEED", "STRICT"]);
}
