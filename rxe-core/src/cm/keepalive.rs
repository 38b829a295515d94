//! Detects the death of a peer process. With kernel RDMA, its kernel would have sent DREQs for it.
//!
//! Once a second, each peer is sent the REP of its oldest connection again. InfiniBand answers a repeated REP
//! with an RTU, and a REP for an unknown connection with a REJ. So if the peer has died, a surviving process
//! on its host answers differently than the peer would. (A DREQ gets the same answer either way.) Silence
//! ends no connection, since the peer may only be stopped.

use std::net::IpAddr;
use std::time::Duration;

use super::connection::{Connection, RemoteProcess, State};
use super::mad::{Rep, Sender};
use super::{CommId, Manager, Offer, Reason};
use crate::Instant;

const INTERVAL: Duration = Duration::from_secs(1);

impl Manager {
    /// Returns when to call [`Self::keep_alive`], or `NEVER` if no peer is on another host.
    pub fn keepalive_deadline(&self) -> Instant {
        self.next_keepalive
    }

    /// Sends a keepalive to each peer on another host, if one is due.
    pub fn keep_alive(&mut self, now: Instant) {
        if now < self.next_keepalive {
            return;
        }
        self.next_keepalive = Instant::NEVER;
        self.suspects.clear();
        let mut peers: Vec<_> =
            self.table.by_peer.keys().copied().filter(RemoteProcess::is_on_another_host).collect();
        peers.sort_unstable();
        for peer in peers {
            self.next_keepalive = now + INTERVAL;
            let oldest = self.table.established_with(peer).next();
            if let Some(id) = oldest {
                self.repeat_rep(now, id);
            }
        }
    }

    /// Returns the address and first QP number of a process that has just made its first connection with us.
    pub fn poll_new_peer(&mut self) -> Option<(IpAddr, u32)> {
        self.new_peers.pop().map(|peer| (peer.remote, peer.qp_range))
    }

    /// Ends all connections with a dead process. That is the one whose address satisfies `is_dead_host` and whose
    /// QP numbers start at `qp_range`.
    pub fn peer_died(&mut self, now: Instant, is_dead_host: impl Fn(IpAddr) -> bool, qp_range: u32) {
        let is_dead = |peer: &RemoteProcess| peer.qp_range == qp_range && is_dead_host(peer.remote);
        let mut dead: Vec<_> = self.table.by_peer.keys().copied().filter(is_dead).collect();
        dead.sort_unstable();
        for peer in dead {
            self.end_all_with(now, peer);
        }
    }

    pub(super) fn end_all_with(&mut self, now: Instant, peer: RemoteProcess) {
        for id in self.table.connections_with(peer).collect::<Vec<_>>() {
            self.ended_by_peer(now, id, Reason::CONSUMER, &[]);
        }
    }

    /// Indexes a connection under its remote process, whose REQ or REP has just arrived.
    pub(super) fn meet_peer(&mut self, now: Instant, id: CommId) {
        let Some(peer) = self.table.index_by_peer(id) else { return };
        if self.table.connections_with(peer).nth(1).is_none() {
            self.new_peers.push(peer);
        }
        if peer.is_on_another_host() {
            self.next_keepalive = self.next_keepalive.min(now + INTERVAL);
        }
    }

    /// Called when the peer's host does not know one of our connections. Sends a keepalive on all the others.
    pub(super) fn suspect(&mut self, now: Instant, peer: RemoteProcess) {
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
