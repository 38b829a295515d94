//! Finds `URXE_` variables that nothing reads, since a misspelt one would otherwise be silently ignored.

use std::ffi::OsString;
use std::{env, fmt};

/// Lists the unknown variables that `urxe` has already warned of, so that each process need not warn again.
pub const NAMED: &str = "URXE_UNKNOWN";

const PREFIX: &str = "URXE_";
/// The settings of the device, without the prefix. Each is also an option of `urxe run`.
pub const SETTINGS: &[&str] = &[
    "DEVICES",
    "FAULT",
    "GUARD_MEMORY",
    "HISTORY",
    "IO",
    "IPV4_GID0",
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
/// The variables that are no settings, without the prefix, each with its description for `docs/options.md`.
pub const OTHERS: &[(&str, &str)] = &[
    ("JOURNAL", "Set by `urxe run`: where each process leaves its counts for the verdict"),
    ("JOURNAL_HISTORY", "Set by `urxe run --trace`: has each process leave its history there too"),
    ("STREAMS", "Set by `urxe run`: the file by which each process gets its own random stream from the seed"),
    ("UNKNOWN", "Set by `urxe run`: the misspelt variables that it has already warned of"),
    ("BINARY", "For `scripts/package` and `scripts/check-install`: an executable that is already built"),
    ("GIT", "For the CI recipes: the Git URL to install urxe from"),
    ("TEST_BINARY", "For the tests: the executable to test, instead of one that they build"),
    ("TEST_RDMA_CORE", "For the tests: the prefix of another rdma-core, set by `scripts/check-rdma-core`"),
];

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

/// Returns the unknown variables that have not been warned of yet.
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
        let is_other = OTHERS.iter().any(|&(other, _)| other == rest);
        let is_known = name == capitals && (SETTINGS.contains(&rest) || is_other);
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
