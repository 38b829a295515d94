//! Counts the faults that have been injected.

use std::fmt;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute_mut, transmute_ref};

/// The count for each kind of fault. The field names appear in `urxe stat --json`, and so must never change.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
#[serde(default)]
pub struct Injected {
    /// This and the next four count packets.
    pub dropped: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub corrupted: u64,
    pub delayed: u64,
    /// This and the rest count how often `fail-qp`, `cut`, `event` and `remove` have acted.
    pub failed_qps: u64,
    pub cuts: u64,
    pub events: u64,
    pub removals: u64,
}

impl Injected {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    pub fn words(&self) -> &[u64; Self::WORDS] {
        transmute_ref!(self)
    }

    pub fn add_words(&mut self, words: &[u64]) {
        let own: &mut [u64; Self::WORDS] = transmute_mut!(self);
        own.iter_mut().zip(words).for_each(|(own, word)| *own = own.wrapping_add(*word));
    }

    /// The counts that are not zero, by the names of their fields.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let names: [_; Self::WORDS] = [
            "dropped",
            "duplicated",
            "reordered",
            "corrupted",
            "delayed",
            "failed_qps",
            "cuts",
            "events",
            "removals",
        ];
        names.into_iter().zip(*self.words()).filter(|&(_, count)| count > 0)
    }
}

/// Such as `3 dropped, 1 cut`, or `none`.
impl fmt::Display for Injected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(name, count): (&str, u64)| {
            let name = if count == 1 { name.trim_end_matches('s') } else { name };
            format!("{count} {}", name.replace("_qp", " QP"))
        };
        let parts: Vec<_> = self.named().map(describe).collect();
        if parts.is_empty() { f.write_str("none") } else { f.write_str(&parts.join(", ")) }
    }
}
