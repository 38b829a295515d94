//! Packets and wake-ups that other threads queue for a lane without taking the lane's lock.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_utils::CachePadded;
use rxe_core::wire::{Envelope, Segments};
use rxe_core::{PathId, Qpn, SocketState};

use crate::os::sync::{Mutex, MutexGuard};

/// Once a backlog reaches either limit, the receiving thread processes it instead of adding to it.
const MOST_BYTES: usize = 512 << 10;
const MOST_RUNS: usize = 2048;

struct Run {
    qpn: Qpn,
    envelope: Envelope,
    identification: u16,
    size: usize,
    place: Range<usize>,
    socket: SocketState,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// Packets that have been read from the socket and not yet processed.
    runs: Vec<Run>,
    bytes: Vec<u8>,
    /// Paths for which another lane has made room in a peer's window.
    pub woken: Vec<PathId>,
}

impl Backlog {
    /// Queues a run of packets. Returns false if the backlog is full.
    #[inline]
    pub fn push(&mut self, qpn: Qpn, envelope: &Envelope, run: &Segments<'_>, socket: SocketState) -> bool {
        let &Segments { bytes, size, identification } = run;
        let place = self.bytes.len()..self.bytes.len() + bytes.len();
        let has_room = place.end <= MOST_BYTES && self.runs.len() < MOST_RUNS;
        if has_room {
            self.runs.push(Run { qpn, envelope: *envelope, identification, size, place, socket });
            self.bytes.extend_from_slice(bytes);
        }
        has_room
    }

    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(Qpn, &Envelope, Segments<'_>, SocketState)) {
        for Run { qpn, envelope, identification, size, place, socket } in self.runs.drain(..) {
            take(qpn, &envelope, Segments { bytes: &self.bytes[place], size, identification }, socket);
        }
        self.bytes.clear();
    }
}

#[derive(Default)]
pub(super) struct SharedBacklog {
    is_filled: CachePadded<AtomicBool>,
    backlog: CachePadded<Mutex<Backlog>>,
}

impl SharedBacklog {
    #[inline]
    pub fn is_filled(&self) -> bool {
        self.is_filled.load(SeqCst)
    }

    /// Locks the backlog in order to add to it, and marks its lane as having work.
    #[inline]
    pub fn fill(&self) -> MutexGuard<'_, Backlog> {
        let backlog = self.backlog.lock();
        self.is_filled.store(true, SeqCst);
        backlog
    }

    /// Takes the backlog's contents by swapping them with `empty`.
    #[inline]
    pub fn swap(&self, empty: &mut Backlog) {
        let mut backlog = self.backlog.lock();
        std::mem::swap(&mut *backlog, empty);
        self.is_filled.store(false, SeqCst);
    }
}
