//! The paths of a lane's QPs, and whose turn it is to send.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use slab::Slab;

use crate::congestion::Path;
use crate::{Qpn, Route};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Peer(IpAddr, u32);

struct Entry {
    path: Path,
    peer: Option<Peer>,
    users: usize,
    in_line: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct PathId(usize);

pub(super) struct Paths {
    /// The first is for QPs that get no acknowledgements, and so never closes.
    entries: Slab<Entry>,
    by_peer: HashMap<Peer, PathId>,
    /// The paths that may have both room and a QP that wants it.
    line: VecDeque<PathId>,
    most_window: u64,
}

impl Paths {
    pub fn new(most_window: u64) -> Self {
        let mut paths =
            Self { entries: Slab::new(), by_peer: HashMap::new(), line: VecDeque::new(), most_window };
        paths.insert(None);
        paths
    }

    fn insert(&mut self, peer: Option<Peer>) -> PathId {
        PathId(self.entries.insert(Entry {
            path: Path::new(self.most_window),
            peer,
            users: 0,
            in_line: false,
        }))
    }

    pub fn attach(&mut self, route: &Route, dest_qpn: Qpn) -> PathId {
        let peer = Peer(route.destination, dest_qpn.get() / urxe_route::QP_RANGE);
        let id = self.by_peer.get(&peer).copied().unwrap_or_else(|| self.insert(Some(peer)));
        self.by_peer.insert(peer, id);
        self.entries[id.0].users += 1;
        id
    }

    pub fn detach(&mut self, id: PathId) {
        let entry = &mut self.entries[id.0];
        let Some(peer) = entry.peer else { return };
        entry.users -= 1;
        if entry.users == 0 {
            self.by_peer.remove(&peer);
            self.entries.remove(id.0);
            self.line.retain(|&other| other != id);
        }
    }

    #[inline]
    pub fn get(&mut self, id: PathId) -> &mut Path {
        &mut self.entries[id.0].path
    }

    /// To be called when a path may have got room, or a QP that wants it.
    #[inline]
    pub fn offer(&mut self, id: PathId) {
        let entry = &mut self.entries[id.0];
        if !entry.in_line && entry.path.is_open() && !entry.path.ready.is_empty() {
            entry.in_line = true;
            self.line.push_back(id);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.line.is_empty()
    }

    /// The QP whose turn it is.
    pub fn next_turn(&mut self) -> Option<Qpn> {
        loop {
            let entry = &mut self.entries[self.line.pop_front()?.0];
            entry.in_line = false;
            if entry.path.is_open()
                && let Some(qpn) = entry.path.ready.pop_front()
            {
                return Some(qpn);
            }
        }
    }
}
