//! The paths of a lane's QPs, and which of them may have something to send.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use crate::peer::{Load, Path, PeerId};
use crate::{Instant, Mtu, PathId, Peers, Shared};

/// The index of the path for QPs that are unreliable or not connected.
pub(super) const NO_PEER: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    InLine,
    /// The path is waiting for room in the peer's window.
    Blocked,
}

pub(super) struct Entry {
    pub path: Path,
    pub peer: Option<PeerId>,
    /// The time of the lane's timer for this path.
    pub timer: Instant,
    users: usize,
    state: State,
}

pub(super) struct Paths {
    lane: usize,
    peers: Arc<dyn Shared<Peers>>,
    entries: Slab<Entry>,
    by_peer: HashMap<PeerId, usize>,
    line: VecDeque<usize>,
    /// Paths of other lanes that must be woken.
    woken: Vec<PathId>,
}

impl Paths {
    pub fn new(lane: usize, peers: Arc<dyn Shared<Peers>>) -> Self {
        let mut paths = Self {
            lane,
            peers,
            entries: Slab::new(),
            by_peer: HashMap::new(),
            line: VecDeque::new(),
            woken: Vec::new(),
        };
        paths.insert(None, Mtu::default());
        paths
    }

    fn insert(&mut self, peer: Option<PeerId>, mtu: Mtu) -> usize {
        let id = PathId { lane: self.lane, index: self.entries.vacant_key() };
        let (shared, early_bytes) =
            self.peers.write(|peers| (peer.map(|peer| peers.get(peer, mtu)), peers.early_bytes.clone()));
        let path = Path::new(id, shared, early_bytes);
        self.by_peer.extend(peer.map(|peer| (peer, id.index)));
        self.entries.insert(Entry { path, peer, timer: Instant::NEVER, users: 0, state: State::Idle })
    }

    pub fn find(&self, peer: PeerId) -> Option<usize> {
        self.by_peer.get(&peer).copied()
    }

    pub fn attach(&mut self, peer: Option<PeerId>, mtu: Mtu) -> usize {
        let Some(peer) = peer else { return NO_PEER };
        let index = self.find(peer).unwrap_or_else(|| self.insert(Some(peer), mtu));
        self[index].users += 1;
        self[index].path.add_qps(1);
        self.pass_on_wake_ups(index);
        index
    }

    /// Removes a QP from a path. If it was the last one, removes the path and returns the time of its timer.
    pub fn detach(&mut self, index: usize) -> Option<Instant> {
        let entry = &mut self.entries[index];
        let peer = entry.peer?;
        entry.users -= 1;
        entry.path.add_qps(-1);
        let is_unused = entry.users == 0;
        if is_unused {
            for load in Load::ALL {
                entry.path.leave_line(load);
            }
        }
        self.pass_on_wake_ups(index);
        is_unused.then(|| {
            self.by_peer.remove(&peer);
            self.entries.remove(index).timer
        })
    }

    /// Schedules the path because one of its QPs wants a turn, unless the path is waiting for the window.
    #[inline]
    pub fn offer(&mut self, index: usize) {
        if self[index].state == State::Idle {
            self.wake(index);
        }
    }

    /// Schedules the path to ask for a turn, unless it has been removed meanwhile.
    #[inline]
    pub fn wake(&mut self, index: usize) {
        if let Some(entry) = self.entries.get_mut(index).filter(|entry| entry.state != State::InLine) {
            entry.state = State::InLine;
            self.line.push_back(index);
        }
    }

    pub fn block(&mut self, index: usize) {
        self[index].state = State::Blocked;
    }

    /// Wakes the paths for which the peer has found room. Call this after any call that may have reached the
    /// peer.
    #[inline]
    pub fn pass_on_wake_ups(&mut self, index: usize) {
        while let Some(woken) = self[index].path.woken.pop() {
            if woken.lane == self.lane { self.wake(woken.index) } else { self.woken.push(woken) }
        }
    }

    #[inline]
    pub fn take_woken(&mut self) -> Option<PathId> {
        self.woken.pop()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.line.is_empty()
    }

    /// Takes the next scheduled path.
    #[inline]
    pub fn next(&mut self) -> Option<usize> {
        loop {
            let index = self.line.pop_front()?;
            if let Some(entry) = self.entries.get_mut(index) {
                entry.state = State::Idle;
                return Some(index);
            }
        }
    }
}

impl Index<usize> for Paths {
    type Output = Entry;

    #[inline]
    fn index(&self, index: usize) -> &Entry {
        &self.entries[index]
    }
}

impl IndexMut<usize> for Paths {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }
}
