//! Tracks which packets their senders have already recorded, so that a receiver adds no duplicate.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::record::{self, Found};

/// The size of one read, which is enough for the longest record.
const CHUNK: usize = 128 << 10;
/// These two bound the search. A packet whose record is further back is recorded a second time.
const MOST_BYTES_BACK: u64 = 256 << 20;
const MOST_PACKETS_BACK: usize = 1 << 17;

pub(super) struct Sent {
    /// How far the file has been read.
    position: u64,
    newer: HashSet<u64>,
    older: HashSet<u64>,
    chunk: Vec<u8>,
}

impl Sent {
    pub fn after(position: u64) -> Self {
        Self { position, newer: HashSet::new(), older: HashSet::new(), chunk: vec![0; CHUNK] }
    }

    pub fn contains(&mut self, file: &File, packet: &[u8]) -> bool {
        let print = fingerprint(packet);
        if !self.knows(print) {
            let len = file.metadata().map_or(0, |metadata| metadata.len());
            self.position = self.position.clamp(len.saturating_sub(MOST_BYTES_BACK), len);
            while !self.knows(print) && self.position < len && self.read_on(file) {}
        }
        self.knows(print)
    }

    fn knows(&self, print: u64) -> bool {
        self.newer.contains(&print) || self.older.contains(&print)
    }

    /// Reads the next chunk, resynchronising on the next record if needed. Returns true if it advanced.
    fn read_on(&mut self, file: &File) -> bool {
        if self.newer.len() >= MOST_PACKETS_BACK {
            self.older = std::mem::take(&mut self.newer);
        }
        let (len, mut read) = (file.read_at(&mut self.chunk, self.position).unwrap_or(0), 0);
        loop {
            read += match record::parse(&self.chunk[read..len]) {
                Found::Record(len, sent) => {
                    self.newer.extend(sent.map(fingerprint));
                    len
                }
                Found::Nothing => 1,
                Found::Part => break,
            };
        }
        self.position += read as u64;
        read > 0
    }
}

/// Identifies a packet by its PSN and its ICRC, which covers everything else.
fn fingerprint(packet: &[u8]) -> u64 {
    let (psn, icrc) = (packet.iter().skip(8).take(4), packet.iter().rev().take(4));
    psn.chain(icrc).fold(0, |print, &byte| print << 8 | u64::from(byte))
}
