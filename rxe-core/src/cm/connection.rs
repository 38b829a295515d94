//! The state of one connection, and the table that indexes all of them.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use urxe_route::QP_RANGE;

use super::mad::Ids;
use super::{CommId, ListenerId, Mad, Offer, Path, Service, Terms, Transmit, Transport};
use crate::{Psn, Qpn};

/// The state of a connection. A SIDR exchange uses the first two, and ends in `Answered` or `Closed`.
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
    /// Ended by this REJ or SIDR reply, which is kept for a while to be resent if the peer asks again.
    Answered(Box<Mad>),
    Closed,
}

impl State {
    /// Returns true for an incoming connection that the peer has not yet confirmed.
    pub fn is_half_open(&self) -> bool {
        matches!(self, Self::ReqReceived | Self::RepSent)
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::TimeWait | Self::Answered(_) | Self::Closed)
    }
}

/// Identifies a remote QP by its address, its device's GUID and its number.
pub(super) type RemoteQp = (IpAddr, u64, Qpn);

/// The process at the far end of some connections. It is identified by its first range of QP numbers, from
/// which its communication ids are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct RemoteProcess {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub qp_range: u32,
}

impl RemoteProcess {
    pub fn is_on_another_host(&self) -> bool {
        self.local != self.remote && !self.remote.is_loopback()
    }
}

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
    /// Set once the caller has released the connection. It raises no more events, and is removed when closed.
    pub released: bool,
    /// The connection's key in `Table::by_peer`, which orders a peer's connections by age.
    serial: Option<u64>,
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
            serial: None,
        }
    }

    pub fn transmit(&self, mad: Mad) -> Transmit {
        let Path { local, remote, traffic_class, .. } = self.path;
        Transmit { local: local.ip(), remote: remote.ip(), traffic_class, mad }
    }

    /// Records the parameters of the peer's REQ or REP.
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

    pub fn peer(&self) -> RemoteProcess {
        let qp_range = self.ids.remote.steering().get() / QP_RANGE * QP_RANGE;
        RemoteProcess { local: self.path.local.ip(), remote: self.path.remote.ip(), qp_range }
    }

    fn request_key(&self) -> (IpAddr, CommId) {
        (self.path.remote.ip(), self.ids.remote)
    }
}

/// All connections, with their indexes. The maps use a keyed hash, since remote hosts choose the keys.
#[derive(Default)]
pub(super) struct Table {
    pub by_id: HashMap<CommId, Connection>,
    /// Incoming requests by their sender's address and id, to detect duplicates.
    pub by_request: HashMap<(IpAddr, CommId), CommId>,
    /// Live connections by their remote QP, to detect stale ones.
    pub by_remote_qp: HashMap<RemoteQp, CommId>,
    /// Each remote process's live connections, oldest first, once its REQ or REP has arrived.
    pub by_peer: HashMap<RemoteProcess, BTreeMap<u64, CommId>>,
    next_serial: u64,
    pub half_open: usize,
}

impl Table {
    pub fn index_by_peer(&mut self, id: CommId) -> Option<RemoteProcess> {
        let connection = self.by_id.get_mut(&id).filter(|it| it.transport != Transport::Ud)?;
        self.next_serial += 1;
        connection.serial = Some(self.next_serial);
        self.by_peer.entry(connection.peer()).or_default().insert(self.next_serial, id);
        Some(connection.peer())
    }

    pub fn connections_with(&self, peer: RemoteProcess) -> impl Iterator<Item = CommId> {
        self.by_peer.get(&peer).into_iter().flat_map(BTreeMap::values).copied()
    }

    pub fn established_with(&self, peer: RemoteProcess) -> impl Iterator<Item = CommId> {
        self.connections_with(peer)
            .filter(|id| self.by_id.get(id).is_some_and(|it| it.state == State::Established))
    }

    pub fn insert_request(&mut self, connection: Connection) {
        self.by_request.insert(connection.request_key(), connection.ids.local);
        self.by_id.insert(connection.ids.local, connection);
    }

    /// Frees the memory that a burst of connections took, once most of them have gone.
    fn shrink(&mut self) {
        if self.by_id.len() <= self.by_id.capacity() / 8 {
            self.by_id.shrink_to_fit();
            self.by_request.shrink_to_fit();
            self.by_remote_qp.shrink_to_fit();
            self.by_peer.shrink_to_fit();
        }
    }

    /// Changes a connection's state. Every change goes through here, to keep `half_open` and the indexes
    /// right.
    pub fn set_state(&mut self, id: CommId, state: State) {
        let Some(connection) = self.by_id.get_mut(&id) else { return };
        self.half_open += usize::from(state.is_half_open());
        self.half_open -= usize::from(connection.state.is_half_open());
        connection.state = state;
        if connection.state.is_over() && self.by_remote_qp.get(&connection.remote_qp()) == Some(&id) {
            self.by_remote_qp.remove(&connection.remote_qp());
        }
        if let Some(serial) = connection.serial.take_if(|_| connection.state.is_over())
            && let Some(connections) = self.by_peer.get_mut(&connection.peer())
        {
            connections.remove(&serial);
            if connections.is_empty() {
                self.by_peer.remove(&connection.peer());
            }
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
