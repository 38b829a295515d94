//! An id's connection, and the QP that it connects.
//!
//! Each call takes the QP that it moves through its states. If that is `None`, the program moves the QP
//! itself with [`Id::qp_change`], and puts the QP's number in its [`Offer`].

use std::net::IpAddr;

use rxe_core::cm::{self, CommId, Terms};
use rxe_core::{Instant, ensure};

use super::agent::{Agent, WithIds, transport_of};
use super::id::{Phase, State};
use super::{Id, Offer, Path, QKEY, Reason};
use crate::verbs::{Access, AddressVector, Psn, Qp, QpChange, QpState, QpType};
use crate::{Error, Result};
use urxe_runtime::os::net_error;

const READYING: [QpState; 3] = [QpState::Init, QpState::Rtr, QpState::Rts];
/// The RNR retry count that means unlimited retries.
const FOR_EVER: u8 = 7;
/// The RNR timer code for 0.64 ms. If the peer retries without limit, a longer delay only adds latency.
const SHORT_RNR_TIMER: u8 = 12;
/// The RNR timer code for 655 ms. This is Linux's value, on which programs with few retries rely.
const LONG_RNR_TIMER: u8 = 0;

fn refusal(error: cm::Error) -> Error {
    let errno = match error {
        cm::Error::WrongState | cm::Error::PrivateDataTooLong(_) => libc::EINVAL,
        cm::Error::AlreadyEstablished => libc::EISCONN,
        cm::Error::TooManyConnections => libc::ENOMEM,
    };
    Error::new(errno, error.to_string())
}

impl Id {
    /// Prepares a new QP for posting receives: moves it to INIT, or to RTS if it is UD.
    pub fn init_qp(&self, qp: &Qp) -> Result<()> {
        let states = if self.qp_type == QpType::Ud { &READYING[..] } else { &READYING[..1] };
        states.iter().try_for_each(|&state| qp.modify(&self.qp_change(state)?))
    }

    /// Requests a connection to the resolved address. For UD, asks the service for its QP number.
    ///
    /// In the offer, 255 for `responder_resources` or `initiator_depth` means the device's maximum.
    pub fn connect(&self, qp: Option<&Qp>, mut offer: Offer) -> Result<()> {
        let mut state = self.lock()?;
        let Phase::Resolved(path) = state.phase else {
            return Err(Error::new(
                libc::EINVAL,
                "only an id that is resolved and not yet connected can connect",
            ));
        };
        self.complete_offer(&state, qp, &mut offer, [u8::MAX; 2])?;
        let (engine, path) = (self.context_in(&state)?.engine()?, state.with_options(path));
        if engine.port.is_local(path.remote.ip()) && !self.is_bound_in_process(path.remote.port()) {
            engine.port.check_descriptors_for_request().map_err(net_error)?;
        }
        let connection = engine.with_ids(|agent, now| {
            let connection = agent.manager.connect(now, self.space, transport_of(self.qp_type), path, &offer);
            let connection = connection.map_err(refusal)?;
            agent.attach(connection, &self.sink);
            Ok::<_, Error>(connection)
        })?;
        (state.phase, state.peers_rnr_retry) =
            (Phase::Connection(path, connection), Some(offer.rnr_retry_count));
        Ok(())
    }

    /// Accepts the request that created this id. The QP is moved to RTS before the reply is sent.
    ///
    /// In the offer, 255 for `responder_resources` or `initiator_depth` means what the peer asked for, up to
    /// the device's maximum.
    pub fn accept(&self, qp: Option<&Qp>, mut offer: Offer) -> Result<()> {
        let mut state = self.lock()?;
        let (path, mut terms) = self.terms(&state)?;
        self.complete_offer(&state, qp, &mut offer, [terms.responder_resources, terms.initiator_depth])?;
        (terms.responder_resources, terms.initiator_depth) =
            (offer.responder_resources, offer.initiator_depth);
        state.peers_rnr_retry = Some(offer.rnr_retry_count);
        if let Some(qp) = qp.filter(|_| self.qp_type != QpType::Ud) {
            self.ready(&state, qp, path, terms)?;
        }
        self.with_connection(&state, |agent, now, id| {
            agent.manager.accept(now, id, &offer).map(|()| agent.note_accepted(id))
        })
    }

    /// Completes a connection that the peer has accepted. Rejects it if the QP cannot be moved to RTS.
    pub fn confirm(&self, qp: Option<&Qp>) -> Result<()> {
        let state = self.lock()?;
        if let Some(qp) = qp {
            let (path, terms) = self.terms(&state)?;
            self.ready(&state, qp, path, terms).inspect_err(|_| {
                _ = self.with_connection(&state, |agent, now, id| {
                    agent.manager.reject(now, id, Reason::CONSUMER, &[])
                });
            })?;
        }
        self.with_connection(&state, |agent, now, id| agent.manager.confirm(now, id))
    }

    /// Refuses a connection that is not yet established. The usual reason is [`Reason::CONSUMER`].
    pub fn reject(&self, reason: Reason, private_data: &[u8]) -> Result<()> {
        self.with_connection(&*self.lock()?, |agent, now, id| {
            agent.manager.reject(now, id, reason, private_data)
        })
    }

    /// Reports that data has arrived on an accepted connection, which establishes it without waiting for the
    /// peer's RTU. Fails with `EISCONN` if it is already established.
    pub fn notify_established(&self) -> Result<()> {
        self.with_connection(&*self.lock()?, |agent, now, id| agent.manager.establish(now, id))
    }

    /// Flushes the QP and disconnects, or answers the peer's disconnect request.
    pub fn disconnect(&self, qp: Option<&Qp>) -> Result<()> {
        let state = self.lock()?;
        qp.map(|qp| qp.modify(&QpChange::to(QpState::Error))).transpose()?;
        self.with_connection(&state, |agent, now, id| {
            agent.manager.disconnect(now, id);
            Ok(())
        })
    }

    /// Returns the attributes that move this id's QP to `to`: INIT, RTR or RTS. For a connected QP the last
    /// two are known only after the peer's offer has arrived, and INIT must then be applied again first.
    pub fn qp_change(&self, to: QpState) -> Result<QpChange> {
        let state = self.lock()?;
        self.context_in(&state)?;
        let init = QpChange::to(QpState::Init).pkey_index(0).port(1);
        match (self.qp_type, to) {
            (QpType::Ud, QpState::Init) => Ok(init.qkey(QKEY)),
            (QpType::Ud, QpState::Rtr) => Ok(QpChange::to(to)),
            (QpType::Ud, QpState::Rts) => Ok(QpChange::to(to).sq_psn(Psn::default())),
            (_, QpState::Init) if self.agreement(&state).is_none() => Ok(init.access(Access::empty())),
            _ => self.terms(&state).and_then(|(path, terms)| self.agreed_change(&state, to, path, terms)),
        }
    }

    /// Returns the peer's address vector, for a UD QP's address handle.
    pub fn address_vector(&self) -> Result<AddressVector> {
        let path = self.path().ok_or_else(|| Error::new(libc::EINVAL, "the id has no peer yet"))?;
        self.vector(&*self.lock()?, path)
    }

    /// Returns the address vector from this id to a multicast group. To receive, [`Qp::attach`] to the group.
    pub fn multicast_vector(&self, group: IpAddr) -> Result<AddressVector> {
        let group = group.to_canonical();
        ensure!(self.qp_type == QpType::Ud, EINVAL, "only a UD id can join a multicast group");
        ensure!(group.is_multicast(), EINVAL, "{group} is no multicast address: use 224.0.0.0/4 or ff00::/8");
        let local = self.local_address();
        let state = self.lock()?;
        let (link, local) =
            (self.context_in(&state)?.engine()?.port.link(), local.map(|it| it.ip().to_canonical()));
        let usable = || link.gids().filter(|(_, gid)| gid.is_ipv4() == group.is_ipv4());
        let (index, _) =
            (usable().find(|&(_, gid)| Some(gid) == local)).or_else(|| usable().next()).ok_or_else(|| {
                Error::new(libc::EADDRNOTAVAIL, format!("{} has no address that reaches {group}", link.name))
            })?;
        let mut vector = AddressVector::new(group, index as u8);
        vector.traffic_class = state.options.traffic_class;
        Ok(vector)
    }

    /// Fills in the fields that the QP and the device determine. `asked` holds the `responder_resources` and
    /// `initiator_depth` that the peer requested.
    fn complete_offer(
        &self,
        state: &State,
        qp: Option<&Qp>,
        offer: &mut Offer,
        asked: [u8; 2],
    ) -> Result<()> {
        if let Some(qp) = qp {
            (offer.qpn, offer.srq) = (qp.qpn(), qp.has_srq());
        }
        if self.qp_type == QpType::Ud {
            offer.qkey = if offer.qkey == 0 { QKEY } else { offer.qkey };
            return Ok(());
        }
        let most = self.context_in(state)?.limits().rd_atomic;
        for (depth, asked) in
            [&mut offer.responder_resources, &mut offer.initiator_depth].into_iter().zip(asked)
        {
            *depth = if *depth == u8::MAX { asked.min(most) } else { *depth };
            ensure!(
                *depth <= most,
                EINVAL,
                "a QP has at most {most} reads and atomics in flight, not {depth}"
            );
        }
        Ok(())
    }

    fn ready(&self, state: &State, qp: &Qp, path: Path, terms: Terms) -> Result<()> {
        READYING.iter().try_for_each(|&to| qp.modify(&self.agreed_change(state, to, path, terms)?))
    }

    fn agreed_change(&self, state: &State, to: QpState, path: Path, terms: Terms) -> Result<QpChange> {
        let mut change = QpChange::to(to);
        match to {
            QpState::Init => {
                let mut access = Access::REMOTE_WRITE;
                let answered = Access::REMOTE_READ
                    | Access::REMOTE_ATOMIC
                    | Access::FLUSH_GLOBAL
                    | Access::FLUSH_PERSISTENT;
                access.set(answered, terms.responder_resources > 0);
                change = change.pkey_index(0).port(1).access(access);
            }
            QpState::Rtr => {
                change = change.address(self.vector(state, path)?).path_mtu(path.mtu);
                change = change.dest_qpn(terms.remote_qpn).rq_psn(terms.receive_psn);
                if matches!(self.qp_type, QpType::Rc | QpType::XrcRecv) {
                    let retries_for_ever = state.peers_rnr_retry.is_some_and(|count| count >= FOR_EVER);
                    change =
                        change.min_rnr_timer(if retries_for_ever { SHORT_RNR_TIMER } else { LONG_RNR_TIMER });
                    change = change.max_dest_rd_atomic(terms.responder_resources);
                }
            }
            QpState::Rts => {
                change = change.sq_psn(terms.send_psn);
                if self.qp_type != QpType::Uc {
                    change = change.timeout(state.options.ack_timeout.unwrap_or(path.ack_timeout));
                }
                if matches!(self.qp_type, QpType::Rc | QpType::XrcSend) {
                    change = change.retry_count(terms.retry_count).rnr_retry(terms.rnr_retry_count);
                    change = change.max_rd_atomic(terms.initiator_depth);
                }
            }
            _ => {
                return Err(Error::new(
                    libc::EINVAL,
                    "the connection manager sets a QP to init, RTR and RTS only",
                ));
            }
        }
        Ok(change)
    }

    fn vector(&self, state: &State, path: Path) -> Result<AddressVector> {
        let (link, local) = (self.context_in(state)?.engine()?.port.link(), path.local.ip());
        // Take the last match: without an IPv6 address, the IPv4 one appears twice and programs expect index
        // 1.
        let index = link.addresses.iter().rposition(|&gid| gid == local);
        let index =
            index.ok_or_else(|| Error::new(libc::EADDRNOTAVAIL, format!("the device has lost {local}")))?;
        let mut vector = AddressVector::new(path.remote.ip(), index as u8);
        (vector.traffic_class, vector.hop_limit, vector.flow_label) =
            (path.traffic_class, path.hop_limit, path.flow_label);
        vector.lid = link.lid_of(path.remote.ip());
        Ok(vector)
    }

    pub(super) fn agreement(&self, state: &State) -> Option<(Path, Terms)> {
        let Phase::Connection(_, connection) = state.phase else { return None };
        self.context_in(state).ok()?.engine().ok()?.with_ids(|agent, _| agent.manager.terms(connection))
    }

    fn terms(&self, state: &State) -> Result<(Path, Terms)> {
        self.agreement(state)
            .ok_or_else(|| Error::new(libc::EINVAL, "the id has no offer from a peer, or no longer"))
    }

    fn with_connection<T>(
        &self,
        state: &State,
        call: impl FnOnce(&mut Agent<'_>, Instant, CommId) -> Result<T, cm::Error>,
    ) -> Result<T> {
        let Phase::Connection(_, connection) = state.phase else {
            return Err(Error::new(libc::EINVAL, "the id has no connection"));
        };
        self.context_in(state)?.engine()?.with_ids(|agent, now| call(agent, now, connection).map_err(refusal))
    }
}
