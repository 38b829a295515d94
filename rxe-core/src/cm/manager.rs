//! The manager's calls and timers. Incoming MADs are handled in `receive`.

use std::collections::{HashSet, VecDeque};
use std::iter;
use std::ops::Range;
use std::time::Duration;

use super::connection::{Connection, RemoteProcess, State, Table};
use super::ids::{IdSequence, PREFIXES};
use super::listeners::{Listener, Listeners};
use super::mad::{Answers, Bare, Dreq, Ids, Rej, Rep, Req, Sender, SidrRep, SidrReq};
use super::outbox::Outbox;
use super::{
    CommId, Error, Event, ListenerId, MAX_BACKLOG, Mad, Offer, Path, PortSpace, Reason, Scope, Service,
    Terms, Transmit, Transport,
};
use crate::secret::Secrets;
use crate::{Instant, Mtu, Psn};

/// The most connections of one manager, those in time-wait included.
pub const MAX_CONNECTIONS: usize = 1 << 18;
/// The most incoming connections that are not yet established. Further requests are dropped.
pub const MAX_HALF_OPEN: usize = 8192;
/// Twice the default retransmit timeout, and longer than the wait before a MAD's first retransmission.
pub(super) const TIME_WAIT: Duration = Duration::from_millis(1100);

/// The connection manager of one device in one process.
pub struct Manager {
    pub(super) guid: u64,
    /// The largest path MTU that the link carries.
    pub(super) mtu: Mtu,
    ids: IdSequence,
    pub(super) secrets: Secrets,
    pub(super) table: Table,
    pub(super) listeners: Listeners,
    pub(super) outbox: Outbox,
    /// The end of each time-wait. All last equally long, so the queue is sorted.
    time_wait: VecDeque<(Instant, CommId)>,
    events: VecDeque<(CommId, Event)>,
    /// Connections that have just sent a message which needs an answer.
    awaiting_answer: Vec<CommId>,
    /// Remote processes that have just gone from no connection to one.
    pub(super) new_peers: Vec<RemoteProcess>,
    pub(super) next_keepalive: Instant,
    /// Remote processes whose connections have all been checked since the last round of keepalives.
    pub(super) suspects: HashSet<RemoteProcess>,
}

impl Manager {
    /// Creates a manager. The low 24 bits of each local id will lie in `steering`, which must hold 2,048
    /// numbers or more and not zero. `seed` decides ids and PSNs, so outside a test it must be hard to guess.
    pub fn new(guid: u64, mtu: Mtu, steering: Range<u32>, seed: u128) -> Self {
        assert!(steering.len() * PREFIXES as usize > MAX_CONNECTIONS, "too few ids");
        Self {
            guid,
            mtu,
            ids: IdSequence::new(steering, seed),
            secrets: Secrets::new(seed),
            table: Table::default(),
            listeners: Listeners::default(),
            outbox: Outbox::default(),
            time_wait: VecDeque::new(),
            events: VecDeque::new(),
            awaiting_answer: Vec::new(),
            new_peers: Vec::new(),
            next_keepalive: Instant::NEVER,
            suspects: HashSet::new(),
        }
    }

    /// Follows a change of the link's MTU.
    pub fn set_mtu(&mut self, mtu: Mtu) {
        self.mtu = mtu;
    }

    /// Starts listening, or changes the backlog. A backlog of zero means the maximum. The caller must ensure
    /// that the scopes of listeners on one service do not overlap.
    pub fn listen(
        &mut self,
        id: ListenerId,
        service: Service,
        scope: Scope,
        transport: Transport,
        backlog: usize,
    ) {
        let backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        self.listeners.insert(service, Listener { id, scope, transport, backlog, waiting: 0 });
    }

    /// Removes a listener. Requests that were already reported are not affected.
    pub fn stop_listening(&mut self, id: ListenerId, service: Service) {
        self.listeners.remove(service, id);
    }

    pub fn stop_all_listening(&mut self) {
        self.listeners = Listeners::default();
    }

    /// Records that the program has taken this request, which makes room in its listener's backlog.
    pub fn take_request(&mut self, id: CommId) {
        if let Some(connection) = self.table.by_id.get_mut(&id)
            && let Some(listener) = connection.backlog.take()
            && let Some(listener) = self.listeners.get(connection.service, listener)
        {
            listener.waiting = listener.waiting.saturating_sub(1);
        }
    }

    /// Sends a REQ, or for UD a SIDR request, to the port in `path.remote`.
    pub fn connect(
        &mut self,
        now: Instant,
        space: PortSpace,
        transport: Transport,
        path: Path,
        offer: &Offer,
    ) -> Result<CommId, Error> {
        let id = self.fresh_id().ok_or(Error::TooManyConnections)?;
        let service = Service::new(space, path.remote.port());
        // Put the service in the transaction id. A REJ that withdraws the request has no other field by which
        // the far host can find the listener's process.
        let transaction = u64::from(service.low_bits()) << 32 | u64::from(id.0);
        let ids = Ids { transaction, local: id, remote: CommId(0) };
        let psn = Psn::new(self.secrets.draw());
        let mad = match transport {
            Transport::Ud => SidrReq::build(ids, service, &path, &offer.private_data)?,
            _ => Req::build(Sender { ids, guid: self.guid, transport, psn, offer }, service, &path)?,
        };
        let mut connection = Connection::new(ids, service, transport, path);
        connection.local_qpn = offer.qpn;
        connection.terms.receive_psn = psn;
        connection.terms.retry_count = offer.retry_count.min(7);
        self.table.by_id.insert(id, connection);
        self.ask(now, id, State::ReqSent, mad);
        Ok(id)
    }

    /// Answers a request with a REP or a SIDR reply.
    pub fn accept(&mut self, now: Instant, id: CommId, offer: &Offer) -> Result<(), Error> {
        let guid = self.guid;
        let connection = self.in_state(id, &State::ReqReceived)?;
        let Connection { ids, transport, service, .. } = *connection;
        if transport == Transport::Ud {
            let reply = SidrRep::new(ids, service, SidrRep::ACCEPTED).with_offer(offer)?;
            self.conclude(now, id, reply.build());
            return Ok(());
        }
        let mad = Rep::build(Sender { ids, guid, transport, psn: connection.terms.receive_psn, offer })?;
        connection.local_qpn = offer.qpn;
        connection.terms.responder_resources = offer.responder_resources;
        connection.terms.initiator_depth = offer.initiator_depth;
        self.ask(now, id, State::RepSent, mad);
        Ok(())
    }

    /// Refuses a connection that is not yet established, from either side.
    pub fn reject(
        &mut self,
        now: Instant,
        id: CommId,
        reason: Reason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let connection = self.table.by_id.get(&id).ok_or(Error::WrongState)?;
        let rej = |answers| Rej::new(connection.ids, answers, reason).with_private_data(private_data);
        let mad = match (&connection.state, connection.transport) {
            (State::ReqReceived, Transport::Ud) => {
                let offer = Offer { private_data: private_data.to_vec(), ..Offer::default() };
                SidrRep::new(connection.ids, connection.service, SidrRep::REJECTED)
                    .with_offer(&offer)?
                    .build()
            }
            (_, Transport::Ud) => return Err(Error::WrongState),
            (State::ReqReceived, _) => rej(Answers::Req)?.build(),
            (State::RepReceived, _) => rej(Answers::Rep)?.build(),
            (State::RepSent, _) => rej(Answers::Other)?.build(),
            (State::ReqSent, _) => {
                Rej::timeout(connection.ids, self.guid).with_private_data(private_data)?.build()
            }
            _ => return Err(Error::WrongState),
        };
        self.conclude(now, id, mad);
        Ok(())
    }

    /// Answers a reply with an RTU, once the QP is ready.
    pub fn confirm(&mut self, now: Instant, id: CommId) -> Result<(), Error> {
        let ids = self.in_state(id, &State::RepReceived)?.ids;
        self.send(id, Bare::rtu(ids));
        self.enter(now, id, State::Established);
        Ok(())
    }

    /// Establishes the connection because data has arrived on its QP, which makes up for a lost RTU.
    pub fn establish(&mut self, now: Instant, id: CommId) -> Result<(), Error> {
        if self.in_state(id, &State::Established).is_ok() {
            return Err(Error::AlreadyEstablished);
        }
        self.in_state(id, &State::RepSent)?;
        self.report(now, id, State::Established, Event::Established);
        Ok(())
    }

    /// Sends a DREQ, or the DREP that the peer waits for. In any other state it does nothing.
    pub fn disconnect(&mut self, now: Instant, id: CommId) {
        let Some(connection) = self.table.by_id.get(&id) else { return };
        let ids = connection.ids;
        match connection.state {
            State::Established | State::RepSent => {
                let mad = Dreq::build(Ids { transaction: id.0.into(), ..ids }, connection.terms.remote_qpn);
                self.ask(now, id, State::DreqSent, mad);
            }
            State::DreqReceived => {
                self.send(id, Bare::drep(ids));
                self.enter(now, id, State::TimeWait);
            }
            _ => {}
        }
    }

    /// Releases a connection in any state. The peer is told, and `id` raises no more events.
    pub fn release(&mut self, now: Instant, id: CommId) {
        self.take_request(id);
        let Some(connection) = self.table.by_id.get_mut(&id) else { return };
        connection.released = true;
        match (&connection.state, connection.transport) {
            (State::Closed, _) | (State::ReqSent, Transport::Ud) => self.enter(now, id, State::Closed),
            (State::Established | State::DreqReceived, _) => self.disconnect(now, id),
            // This fails, harmlessly, if the connection is already ending.
            _ => drop(self.reject(now, id, Reason::CONSUMER, &[])),
        }
    }

    /// Returns a connection that has just sent a new message which needs an answer.
    pub fn poll_awaiting_answer(&mut self) -> Option<CommId> {
        self.awaiting_answer.pop()
    }

    /// Returns the message that `id` is retransmitting, if it has had no answer at all, not even an MRA.
    pub fn unheard(&self, id: CommId) -> Option<&Transmit> {
        self.outbox.unheard(id)
    }

    /// Handles the news that no device runs at the far end, so nothing there listens or is connected.
    pub fn port_unreachable(&mut self, now: Instant, id: CommId) {
        let Some(connection) = self.table.by_id.get(&id) else { return };
        match (&connection.state, connection.transport) {
            (State::ReqSent, Transport::Ud) => {
                let (status, private_data) = (SidrRep::UNSUPPORTED, vec![0; SidrRep::PRIVATE_DATA]);
                self.report(now, id, State::Closed, Event::Unresolved { status, private_data });
            }
            (State::ReqSent, _) => self.ended_by_peer(now, id, Reason::INVALID_SERVICE_ID, &[]),
            (State::Established, _) => self.end_all_with(now, connection.peer()),
            _ => self.ended_by_peer(now, id, Reason::CONSUMER, &[]),
        }
    }

    /// Returns the agreed QP parameters, from the peer's REQ or REP until the connection ends.
    pub fn terms(&self, id: CommId) -> Option<(Path, Terms)> {
        let connection = self.table.by_id.get(&id)?;
        let is_agreed = matches!(
            connection.state,
            State::ReqReceived | State::RepSent | State::RepReceived | State::Established
        );
        is_agreed.then_some((connection.path, connection.terms))
    }

    /// Handles every timer that has expired by `now`.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(id) = self.outbox.next_given_up(now) {
            self.give_up(now, id);
        }
        while let Some((_, id)) = self.time_wait.pop_front_if(|(end, _)| *end <= now) {
            if self.in_state(id, &State::TimeWait).is_ok() {
                self.emit(id, Event::TimeWaitExit);
            }
            self.enter(now, id, State::Closed);
        }
        if self.time_wait.is_empty() {
            self.time_wait.shrink_to_fit();
        }
    }

    /// Returns when to call [`Self::handle_timeout`], or `NEVER` if no timer runs.
    pub fn deadline(&self) -> Instant {
        self.outbox.deadline().min(self.time_wait.front().map_or(Instant::NEVER, |&(end, _)| end))
    }

    /// Returns true if a message is still waiting for the send window.
    pub fn is_holding_back(&self) -> bool {
        self.outbox.is_holding_back()
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.outbox.poll()
    }

    pub fn poll_event(&mut self) -> Option<(CommId, Event)> {
        self.events.pop_front()
    }

    fn give_up(&mut self, now: Instant, id: CommId) {
        let Some(connection) = self.table.by_id.get(&id) else { return };
        if connection.state == State::Established {
            return;
        }
        if connection.state == State::DreqSent {
            return self.report(now, id, State::TimeWait, Event::Disconnected { timed_out: true });
        }
        if connection.transport != Transport::Ud {
            self.send(id, Rej::timeout(connection.ids, self.guid).build());
        }
        self.report(now, id, State::Closed, Event::Unreachable);
    }

    /// Ends a connection on the peer's behalf. The program sees a rejection during the handshake, and a
    /// disconnect after it.
    pub(super) fn ended_by_peer(&mut self, now: Instant, id: CommId, reason: Reason, private_data: &[u8]) {
        let Some(connection) = self.table.by_id.get(&id) else { return };
        match connection.state {
            _ if connection.transport == Transport::Ud => {}
            State::ReqSent | State::ReqReceived | State::RepSent | State::RepReceived => {
                let stale = Rej::new(connection.ids, Answers::Other, Reason::STALE_CONNECTION).build();
                let mut private_data = private_data.to_vec();
                private_data.resize(Rej::PRIVATE_DATA, 0);
                self.report(
                    now,
                    id,
                    State::Answered(Box::new(stale)),
                    Event::Rejected { reason, private_data },
                );
            }
            State::Established | State::DreqSent => {
                self.report(now, id, State::TimeWait, Event::Disconnected { timed_out: false });
            }
            State::DreqReceived | State::TimeWait | State::Answered(_) | State::Closed => {}
        }
    }

    pub(super) fn fresh_id(&mut self) -> Option<CommId> {
        let in_use = &self.table.by_id;
        let mut ids = iter::from_fn(|| (in_use.len() < MAX_CONNECTIONS).then(|| self.ids.draw()));
        ids.find(|id| !in_use.contains_key(id))
    }

    pub(super) fn in_state(&mut self, id: CommId, state: &State) -> Result<&mut Connection, Error> {
        self.table.by_id.get_mut(&id).filter(|connection| connection.state == *state).ok_or(Error::WrongState)
    }

    /// Enters a new state, and stops retransmitting the old state's message.
    pub(super) fn enter(&mut self, now: Instant, id: CommId, state: State) {
        self.outbox.stop(now, id);
        if matches!(state, State::TimeWait | State::Answered(_)) {
            self.time_wait.push_back((now + TIME_WAIT, id));
        }
        self.table.set_state(id, state);
    }

    pub(super) fn report(&mut self, now: Instant, id: CommId, state: State, event: Event) {
        self.emit(id, event);
        self.enter(now, id, state);
    }

    fn emit(&mut self, id: CommId, event: Event) {
        if self.table.by_id.get(&id).is_some_and(|connection| !connection.released) {
            self.events.push_back((id, event));
        }
    }

    pub(super) fn send(&mut self, id: CommId, mad: Mad) {
        if let Some(connection) = self.table.by_id.get(&id) {
            self.outbox.send_once(connection.transmit(mad));
        }
    }

    /// Enters `state`, and retransmits `mad` until it is answered.
    pub(super) fn ask(&mut self, now: Instant, id: CommId, state: State, mad: Mad) {
        if self.unheard(id).is_none() || state != State::Established {
            self.awaiting_answer.push(id);
        }
        self.enter(now, id, state);
        if let Some(connection) = self.table.by_id.get(&id) {
            self.outbox.send_until_answered(now, id, connection.transmit(mad));
        }
    }

    /// Sends a final answer, and keeps it in case the peer retransmits its message.
    fn conclude(&mut self, now: Instant, id: CommId, mad: Mad) {
        self.send(id, mad);
        self.enter(now, id, State::Answered(Box::new(mad)));
    }
}
