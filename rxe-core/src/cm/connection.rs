//! One connection's record, and the table that finds it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;

use super::mad::Ids;
use super::{CommId, ListenerId, Mad, Offer, Path, Service, Terms, Transmit, Transport};
use crate::secret::Secrets;
use crate::{Psn, Qpn};

/// A SIDR exchange uses the first two, and ends in `Answered` or `Closed`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    /// Disconnected, while packets of the connection may still be on their way.
    TimeWait,
    /// Ended by this REJ or SIDR reply, which is kept for a while in case it was lost.
    Answered(Box<Mad>),
    Closed,
}

impl State {
    /// Made by a peer that has yet to show that it hears us.
    pub fn is_half_open(&self) -> bool {
        matches!(self, Self::ReqReceived | Self::RepSent)
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::TimeWait | Self::Answered(_) | Self::Closed)
    }
}

/// A QP anywhere: its address, its device's GUID and its number.
pub(super) type RemoteQp = (IpAddr, u64, Qpn);

pub(super) struct Connection {
    pub ids: Ids,
    pub state: State,
    pub service: Service,
    pub transport: Transport,
    pub path: Path,
    pub local_qpn: Qpn,
    pub remote_guid: u64,
    pub terms: Terms,
    /// The listener whose backlog this counts against.
    pub backlog: Option<ListenerId>,
    /// The caller has let go: there are no more events, and the record goes once it is closed.
    pub released: bool,
}

impl Connection {
    pub fn new(ids: Ids, service: Service, transport: Transport, path: Path) -> Self {
        Self {
            ids,
            state: State::Closed,
            service,
            transport,
            path,
            local_qpn: Qpn::default(),
            remote_guid: 0,
            terms: Terms::default(),
            backlog: None,
            released: false,
        }
    }

    pub fn transmit(&self, mad: Mad) -> Transmit {
        let Path { local, remote, traffic_class, .. } = self.path;
        Transmit { local: local.ip(), remote: remote.ip(), traffic_class, mad }
    }

    /// Takes in the peer's REQ or REP.
    pub fn agree(&mut self, guid: u64, psn: Psn, offer: &Offer) {
        self.remote_guid = guid;
        self.terms.remote_qpn = offer.qpn;
        self.terms.send_psn = psn;
        self.terms.responder_resources = offer.responder_resources;
        self.terms.initiator_depth = offer.initiator_depth;
        self.terms.rnr_retry_count = offer.rnr_retry_count;
    }

    pub fn remote_qp(&self) -> RemoteQp {
        (self.path.remote.ip(), self.remote_guid, self.terms.remote_qpn)
    }

    fn request_key(&self) -> (IpAddr, CommId) {
        (self.path.remote.ip(), self.ids.remote)
    }
}

/// The maps hash with a secret key, since peers choose what goes in them.
#[derive(Default)]
pub(super) struct Table {
    pub by_id: HashMap<CommId, Connection>,
    /// Requests by their sender's id, to know a duplicate.
    pub by_request: HashMap<(IpAddr, CommId), CommId>,
    /// Live connections by their far end, to know a stale one.
    pub by_remote_qp: HashMap<RemoteQp, CommId>,
    pub half_open: usize,
}

impl Table {
    /// A random id that is not in use, with its low 24 bits in `steering`.
    pub fn fresh_id(&self, steering: &Range<u32>, secrets: &Secrets) -> CommId {
        loop {
            let id = CommId(secrets.draw() << 24 | (steering.start + secrets.draw() % steering.len() as u32));
            if !self.by_id.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn insert_request(&mut self, connection: Connection) {
        self.by_request.insert(connection.request_key(), connection.ids.local);
        self.by_id.insert(connection.ids.local, connection);
    }

    /// Gives back the memory that a burst of connections took, once most of them have gone.
    fn shrink(&mut self) {
        if self.by_id.len() <= self.by_id.capacity() / 8 {
            self.by_id.shrink_to_fit();
            self.by_request.shrink_to_fit();
            self.by_remote_qp.shrink_to_fit();
        }
    }

    /// Every change of state comes here, so that the count and the indexes follow.
    pub fn set_state(&mut self, id: CommId, state: State) {
        let Some(connection) = self.by_id.get_mut(&id) else { return };
        self.half_open += usize::from(state.is_half_open());
        self.half_open -= usize::from(connection.state.is_half_open());
        connection.state = state;
        if connection.state.is_over() && self.by_remote_qp.get(&connection.remote_qp()) == Some(&id) {
            self.by_remote_qp.remove(&connection.remote_qp());
        }
        if connection.state == State::Closed {
            if self.by_request.get(&connection.request_key()) == Some(&id) {
                self.by_request.remove(&connection.request_key());
            }
            if connection.released {
                self.by_id.remove(&id);
                self.shrink();
            }
        }
    }
}
