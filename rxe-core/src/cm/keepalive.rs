//! Finds out that a peer process has died, for which a kernel would have sent DREQs.
//!
//! Once a second each peer gets the REP of its oldest connection again. InfiniBand answers a repeated
//! REP with an RTU, and one for an unknown connection with a REJ. So the answer of a surviving process
//! on the peer's host differs from the peer's own, which that of a DREQ would not. Silence ends
//! nothing: the peer may only be stopped.

use std::net::IpAddr;
use std::time::Duration;

use super::connection::{Connection, Peer, State};
use super::mad::{Rep, Sender};
use super::{CommId, Manager, Offer, Reason};
use crate::Instant;

const INTERVAL: Duration = Duration::from_secs(1);

impl Manager {
    /// When to call [`Self::keep_alive`]: `NEVER` without a peer on another host.
    pub fn keepalive_deadline(&self) -> Instant {
        self.next_keepalive
    }

    /// Asks each peer on another host whether it lives, if that is due.
    pub fn keep_alive(&mut self, now: Instant) {
        if now < self.next_keepalive {
            return;
        }
        self.next_keepalive = Instant::NEVER;
        self.suspects.clear();
        let mut peers: Vec<_> = self.table.by_peer.keys().copied().filter(Peer::is_on_another_host).collect();
        peers.sort_unstable();
        for peer in peers {
            self.next_keepalive = now + INTERVAL;
            let oldest = self.table.established_with(peer).next();
            oldest.into_iter().for_each(|id| self.repeat_rep(now, id));
        }
    }

    /// The address and the first QP number of a process with which there was no connection, and now is one.
    pub fn poll_new_peer(&mut self) -> Option<(IpAddr, u32)> {
        self.new_peers.pop().map(|peer| (peer.remote, peer.qp_range))
    }

    /// Ends the connections with a process that is known to be dead: the one at an address that
    /// `is_its` whose QP numbers start at `qp_range`.
    pub fn peer_died(&mut self, now: Instant, is_its: impl Fn(IpAddr) -> bool, qp_range: u32) {
        let is_dead = |peer: &Peer| peer.qp_range == qp_range && is_its(peer.remote);
        let mut dead: Vec<_> = self.table.by_peer.keys().copied().filter(is_dead).collect();
        dead.sort_unstable();
        dead.into_iter().for_each(|peer| self.end_all_with(now, peer));
    }

    pub(super) fn end_all_with(&mut self, now: Instant, peer: Peer) {
        for id in self.table.connections_with(peer).collect::<Vec<_>>() {
            self.ended_by_peer(now, id, Reason::CONSUMER, &[]);
        }
    }

    /// Adds a connection to those of its peer, whose offer has just come.
    pub(super) fn meet_peer(&mut self, now: Instant, id: CommId) {
        let Some(peer) = self.table.index_by_peer(id) else { return };
        if self.table.connections_with(peer).nth(1).is_none() {
            self.new_peers.push(peer);
        }
        if peer.is_on_another_host() {
            self.next_keepalive = self.next_keepalive.min(now + INTERVAL);
        }
    }

    /// The peer's host does not know one of its connections, so each of the others is asked about too.
    pub(super) fn suspect(&mut self, now: Instant, peer: Peer) {
        if self.suspects.insert(peer) {
            for id in self.table.established_with(peer).collect::<Vec<_>>() {
                self.repeat_rep(now, id);
            }
        }
    }

    fn repeat_rep(&mut self, now: Instant, id: CommId) {
        let Some(&Connection { ids, transport, local_qpn, terms, .. }) = self.table.by_id.get(&id) else {
            return;
        };
        let offer = &Offer { qpn: local_qpn, ..Offer::default() };
        if let Ok(rep) = Rep::build(Sender { ids, guid: self.guid, transport, psn: terms.receive_psn, offer })
        {
            self.ask(now, id, State::Established, rep);
        }
    }
}
