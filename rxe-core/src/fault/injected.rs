//! What the faults have done so far.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute_mut, transmute_ref};

/// The names of the fields are those of `urxe stat --json`, and so must never change.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
#[serde(default)]
pub struct Injected {
    /// Packets.
    pub dropped: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub corrupted: u64,
    pub delayed: u64,
    /// Times that `fail-qp`, `cut`, `event` and `remove` have acted.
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

    /// The counts that are not zero, each with words for it.
    pub fn described(&self) -> impl Iterator<Item = (u64, &'static str)> + use<> {
        let words: [_; Self::WORDS] = [
            "dropped",
            "duplicated",
            "reordered",
            "corrupted",
            "delayed",
            "QPs failed",
            "cuts",
            "events",
            "devices removed",
        ];
        (*self.words()).into_iter().zip(words).filter(|&(count, _)| count > 0)
    }
}
