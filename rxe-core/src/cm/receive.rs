//! Handles each kind of incoming MAD in each connection state.

use std::net::{IpAddr, SocketAddr};

use super::connection::{Connection, RemoteQp, State};
use super::mad::{Answers, Bare, Dreq, Ids, Message, Mra, Rej, Rep, Req, SidrRep, SidrReq};
use super::{
    CommId, Event, ListenerId, MAX_HALF_OPEN, Mad, Manager, Offer, Path, Reason, Requested, Transmit,
    Transport,
};
use crate::{Instant, Psn};

/// When a MAD came, and the addresses in its packet.
#[derive(Clone, Copy)]
struct Arrival {
    now: Instant,
    local: IpAddr,
    remote: IpAddr,
}

impl Manager {
    /// Handles a MAD that `remote` sent to QP 1 at `local`. The MAD may be malformed.
    pub fn handle_mad(&mut self, now: Instant, local: IpAddr, remote: IpAddr, mad: &Mad) {
        let at = Arrival { now, local, remote };
        match Message::parse(mad) {
            Some(Message::Req(req)) => self.on_req(at, req),
            Some(Message::Mra(mra)) => self.on_mra(at, mra),
            Some(Message::Rej(rej)) => self.on_rej(at, rej),
            Some(Message::Rep(rep)) => self.on_rep(at, rep),
            Some(Message::Rtu(rtu)) => self.on_rtu(at, rtu.head.ids()),
            Some(Message::Dreq(dreq)) => self.on_dreq(at, dreq),
            Some(Message::Drep(drep)) => self.on_drep(at, drep.head.ids()),
            Some(Message::SidrReq(req)) => self.on_sidr_req(at, req),
            Some(Message::SidrRep(rep)) => self.on_sidr_rep(at, rep),
            None => tracing::debug!(%remote, "dropped a MAD that is not for the connection manager"),
        }
    }

    fn on_req(&mut self, at: Arrival, req: &Req) {
        let offer = req.offer();
        let is_same =
            |known: &Connection| (known.terms.remote_qpn, known.terms.send_psn) == (offer.qpn, req.psn());
        if self.answer_duplicate(at, req.ids(), is_same) {
            return;
        }
        match self.screen(at, req) {
            Ok((listener, mut connection)) => {
                connection.agree(req.guid.get(), req.psn(), &offer);
                self.end_stale(at.now, connection.remote_qp());
                connection.terms.retry_count = offer.retry_count;
                connection.terms.receive_psn = Psn::new(self.secrets.draw());
                self.admit(at, listener, connection, offer);
            }
            Err(reason) => {
                let (remote, port) = (at.remote, req.service().port());
                tracing::debug!(%remote, port, reason = reason.0, "rejected a connection request");
                let rej = match reason {
                    Reason::INVALID_MTU => Rej::invalid_mtu(req.ids(), self.mtu),
                    _ => Rej::new(req.ids(), Answers::Req, reason),
                };
                self.reply(at, rej.build());
            }
        }
    }

    /// Validates a request before any state is stored for it.
    fn screen(&mut self, at: Arrival, req: &Req) -> Result<(ListenerId, Connection), Reason> {
        let service = req.service();
        let listener = self.listeners.serving(service, at.local).ok_or(Reason::INVALID_SERVICE_ID)?;
        let (listener, transport) = (listener.id, listener.transport);
        let port = req.ip.source_port().ok_or(Reason::UNSUPPORTED)?;
        if req.transport() != Some(transport) {
            return Err(Reason::INVALID_TRANSPORT);
        }
        let path = req.path(SocketAddr::new(at.local, service.port()), SocketAddr::new(at.remote, port));
        let path = path.filter(|path| path.mtu <= self.mtu).ok_or(Reason::INVALID_MTU)?;
        Ok((listener, Connection::new(req.ids(), service, transport, path)))
    }

    fn on_sidr_req(&mut self, at: Arrival, req: &SidrReq) {
        let service = req.service();
        let is_same = |known: &Connection| {
            known.service == service && Some(known.path.remote.port()) == req.ip.source_port()
        };
        if self.answer_duplicate(at, req.ids(), is_same) {
            return;
        }
        let listener = self.listeners.serving(service, at.local).filter(|it| it.transport == Transport::Ud);
        let (Some(listener), Some(port)) = (listener, req.ip.source_port()) else {
            return self.reply(at, SidrRep::new(req.ids(), service, SidrRep::UNSUPPORTED).build());
        };
        let path =
            Path::new(SocketAddr::new(at.local, service.port()), SocketAddr::new(at.remote, port), self.mtu);
        let offer = Offer { private_data: req.private_data.to_vec(), ..Offer::default() };
        self.admit(at, listener.id, Connection::new(req.ids(), service, Transport::Ud, path), offer);
    }

    /// Stores and reports a request. If there is no room it is dropped, and its sender will retransmit it.
    fn admit(&mut self, at: Arrival, listener: ListenerId, mut connection: Connection, offer: Offer) {
        let id = self.fresh_id().filter(|_| self.table.half_open < MAX_HALF_OPEN);
        let queue = self.listeners.get(connection.service, listener).filter(|it| it.waiting < it.backlog);
        let (Some(id), Some(queue)) = (id, queue) else {
            return tracing::debug!(remote = %at.remote, "dropped a connection request: too many wait");
        };
        queue.waiting += 1;
        connection.ids.local = id;
        connection.backlog = Some(listener);
        if connection.transport != Transport::Ud {
            self.table.by_remote_qp.insert(connection.remote_qp(), id);
        }
        let path = connection.path;
        self.table.insert_request(connection);
        self.meet_peer(at.now, id);
        self.report(
            at.now,
            id,
            State::ReqReceived,
            Event::Request { id: Requested { listener, path }, offer },
        );
    }

    /// Answers a request that was seen before, and returns true if it was. `is_same` compares the contents,
    /// since a sender may reuse an id.
    fn answer_duplicate(&mut self, at: Arrival, ids: Ids, is_same: impl Fn(&Connection) -> bool) -> bool {
        let known = self.table.by_request.get(&(at.remote, ids.remote));
        let Some(connection) = known.and_then(|id| self.table.by_id.get(id)).filter(|it| is_same(it)) else {
            return false;
        };
        let answer = match &connection.state {
            State::ReqReceived if connection.transport != Transport::Ud => {
                Mra::build(connection.ids, Answers::Req)
            }
            State::Answered(answer) => **answer,
            State::TimeWait => Rej::new(connection.ids, Answers::Req, Reason::STALE_CONNECTION).build(),
            // A REP is retransmitted by its own timer.
            _ => return true,
        };
        self.reply(at, answer);
        true
    }

    /// Disconnects any old connection to `qp`. A peer that offers a connected QP has abandoned that
    /// connection.
    fn end_stale(&mut self, now: Instant, qp: RemoteQp) {
        let stale = self.table.by_remote_qp.remove(&qp);
        // If the peer has already sent a DREQ, the DREP must wait for this side's program.
        if let Some(id) = stale.filter(|&id| self.in_state(id, &State::DreqReceived).is_err()) {
            self.disconnect(now, id);
        }
    }

    fn on_rep(&mut self, at: Arrival, rep: &Rep) {
        let ids = rep.head.ids();
        let Some(connection) = self.addressed(at, ids) else {
            return self.reply(at, Rej::new(ids, Answers::Rep, Reason::INVALID_COMM_ID).build());
        };
        let answer = match &connection.state {
            State::ReqSent => {
                let offer = rep.offer(connection.transport);
                return self.on_first_rep(at, rep, offer);
            }
            State::RepReceived => Mra::build(ids, Answers::Rep),
            // Ignore a keepalive that crossed the peer's RTU or DREQ.
            State::RepSent | State::DreqReceived => return,
            // Send an RTU even after a DREQ, so that the peer sees the connection established before it ends.
            State::Established | State::DreqSent => Bare::rtu(ids),
            State::Answered(answer) if connection.ids.remote == ids.remote => **answer,
            _ => Rej::new(ids, Answers::Rep, Reason::STALE_CONNECTION).build(),
        };
        self.reply(at, answer);
    }

    fn on_first_rep(&mut self, at: Arrival, rep: &Rep, offer: Offer) {
        let ids = rep.head.ids();
        let remote_qp = (at.remote, rep.guid.get(), offer.qpn);
        self.end_stale(at.now, remote_qp);
        let Some(connection) = self.table.by_id.get_mut(&ids.local) else { return };
        connection.ids.remote = ids.remote;
        connection.agree(rep.guid.get(), rep.psn(), &offer);
        self.table.by_remote_qp.insert(remote_qp, ids.local);
        self.meet_peer(at.now, ids.local);
        self.report(at.now, ids.local, State::RepReceived, Event::Accepted(offer));
    }

    fn on_mra(&mut self, at: Arrival, mra: &Mra) {
        let ids = mra.head.ids();
        let asked = match self.addressed(at, ids).map(|connection| &connection.state) {
            Some(State::ReqSent) => Answers::Req,
            Some(State::RepSent) => Answers::Rep,
            Some(State::DreqSent) => Answers::Other,
            _ => return,
        };
        if mra.answers(asked) {
            self.outbox.extend(at.now, ids.local, mra.service_timeout());
        }
    }

    fn on_rej(&mut self, at: Arrival, rej: &Rej) {
        let mut ids = rej.head.ids();
        // A peer that gives up before our reply knows only its own id.
        if ids.local == CommId(0) {
            ids.local = self.table.by_request.get(&(at.remote, ids.remote)).copied().unwrap_or_default();
        }
        let Some(connection) = self.addressed(at, ids) else { return };
        if connection.state == State::Established && rej.answers(Answers::Rep) {
            let peer = connection.peer();
            if rej.reason() == Reason::INVALID_COMM_ID {
                self.suspect(at.now, peer);
            }
            return self.ended_by_peer(at.now, ids.local, rej.reason(), &rej.private_data);
        }
        let is_requesting = connection.state == State::ReqSent;
        match rej.largest_mtu() {
            Some(mtu) if is_requesting => {
                if mtu < connection.path.mtu {
                    connection.path.mtu = mtu;
                    if let Some(req) = self.outbox.stop(at.now, ids.local) {
                        self.ask(at.now, ids.local, State::ReqSent, Req::with_mtu(req.mad, mtu));
                    }
                }
            }
            _ => {
                let is_early = is_requesting && rej.reason() == Reason::INVALID_SERVICE_ID;
                if !(is_early && self.outbox.wait_for_listener(at.now, ids.local)) {
                    self.ended_by_peer(at.now, ids.local, rej.reason(), &rej.private_data);
                }
            }
        }
    }

    fn on_rtu(&mut self, at: Arrival, ids: Ids) {
        match self.addressed(at, ids).map(|connection| &connection.state) {
            Some(State::RepSent) => self.report(at.now, ids.local, State::Established, Event::Established),
            // The answer to a keepalive.
            Some(State::Established) => drop(self.outbox.stop(at.now, ids.local)),
            _ => {}
        }
    }

    fn on_dreq(&mut self, at: Arrival, dreq: &Dreq) {
        let ids = dreq.head.ids();
        let Some(connection) = self.addressed(at, ids).filter(|it| !it.state.is_over()) else {
            return self.reply(at, Bare::drep(ids));
        };
        if connection.local_qpn != dreq.receiver_qpn() {
            return;
        }
        let disconnected = Event::Disconnected { timed_out: false };
        match connection.state {
            State::RepSent | State::Established => {
                connection.ids.transaction = ids.transaction;
                // Only a connected peer disconnects, so a DREQ implies its RTU.
                self.on_rtu(at, ids);
                self.report(at.now, ids.local, State::DreqReceived, disconnected);
            }
            State::DreqSent => {
                self.reply(at, Bare::drep(ids));
                self.report(at.now, ids.local, State::TimeWait, disconnected);
            }
            // The program has yet to confirm or to disconnect, and the peer will ask again.
            _ => {}
        }
    }

    fn on_drep(&mut self, at: Arrival, ids: Ids) {
        if self.addressed(at, ids).is_some_and(|connection| connection.state == State::DreqSent) {
            self.report(at.now, ids.local, State::TimeWait, Event::Disconnected { timed_out: false });
        }
    }

    fn on_sidr_rep(&mut self, at: Arrival, rep: &SidrRep) {
        let id = rep.receiver();
        let asked = self.in_state(id, &State::ReqSent);
        if !asked.is_ok_and(|it| it.transport == Transport::Ud && it.path.remote.ip() == at.remote) {
            return;
        }
        let event = match rep.status {
            SidrRep::ACCEPTED => Event::Resolved(rep.offer()),
            SidrRep::UNSUPPORTED if self.outbox.wait_for_listener(at.now, id) => return,
            status => Event::Unresolved { status, private_data: rep.offer().private_data },
        };
        self.report(at.now, id, State::Closed, event);
    }

    /// Returns the connection that a message names, if the message comes from that connection's peer.
    fn addressed(&mut self, at: Arrival, ids: Ids) -> Option<&mut Connection> {
        self.table.by_id.get_mut(&ids.local).filter(|connection| {
            connection.transport != Transport::Ud
                && connection.path.remote.ip() == at.remote
                && (connection.ids.remote == ids.remote || connection.state == State::ReqSent)
        })
    }

    fn reply(&mut self, at: Arrival, mad: Mad) {
        self.outbox.send_once(Transmit { local: at.local, remote: at.remote, traffic_class: 0, mad });
    }
}
