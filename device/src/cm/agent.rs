//! The connection manager of one running device: the state machine, and the ids that it serves.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use rxe_core::cm::{self, CommId, ListenerId, Manager, Scope, Service, Transport};
use rxe_core::{Instant, Mtu};
use urxe_net::{Link, Port, QP_RANGE};

use super::channel::EventSink;
use super::ports::Ports;
use super::probes::Probes;
use super::{EventKind, Id, PortSpace};
use crate::verbs::{Context, QpType, guid};

/// What the id of a new request is made from.
pub(super) struct Listener {
    pub sink: Arc<EventSink>,
    pub device: Context,
    pub space: PortSpace,
    pub qp_type: QpType,
}

pub(crate) struct Agent {
    pub(crate) manager: Manager,
    pub(super) ports: Ports,
    pub(super) probes: Probes,
    listeners: HashMap<ListenerId, Listener>,
    connections: HashMap<CommId, (Arc<EventSink>, IpAddr)>,
}

pub(super) fn transport_of(qp_type: QpType) -> Transport {
    match qp_type {
        QpType::Uc => Transport::Uc,
        QpType::Ud => Transport::Ud,
        QpType::XrcSend | QpType::XrcRecv => Transport::Xrc,
        _ => Transport::Rc,
    }
}

impl Agent {
    pub(crate) fn new(link: &Link, qp_range: u32, seed: u128) -> Self {
        Self {
            manager: Manager::new(guid(link), Mtu::for_link(link.mtu), qp_range..qp_range + QP_RANGE, seed),
            ports: Ports::default(),
            probes: Probes::default(),
            listeners: HashMap::new(),
            connections: HashMap::new(),
        }
    }

    pub(super) fn listen(&mut self, listener: Listener, service: Service, scope: Scope, backlog: usize) {
        let id = ListenerId(listener.sink.token);
        self.manager.listen(id, service, scope, transport_of(listener.qp_type), backlog);
        self.listeners.insert(id, listener);
    }

    pub(super) fn unbind(&mut self, id: ListenerId, service: Service) {
        self.manager.stop_listening(id, service);
        self.listeners.remove(&id);
        self.ports.release(service, id.0);
    }

    pub(super) fn attach(&mut self, connection: CommId, sink: &Arc<EventSink>, local: IpAddr) {
        self.connections.insert(connection, (sink.clone(), local));
    }

    pub(super) fn release(&mut self, now: Instant, connection: CommId) {
        if self.connections.remove(&connection).is_some() {
            self.manager.release(now, connection);
        }
    }

    /// Tells every peer that this side has gone, and turns new ones away.
    pub(crate) fn leave(&mut self, now: Instant) {
        self.manager.stop_all_listening();
        self.connections.drain().for_each(|(connection, _)| self.manager.release(now, connection));
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant, port: &Port) {
        self.manager.handle_timeout(now);
        self.probes.handle_timeout(now, port, &mut self.manager);
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.manager.deadline().min(self.probes.deadline)
    }

    pub(crate) fn neighbour_gone(&mut self, now: Instant, link: &Link, qp_range: u32) {
        let range = qp_range..qp_range + QP_RANGE;
        self.manager
            .peers_died(now, |ip, id| range.contains(&id.steering().get()) && link.addresses.contains(&ip));
    }

    pub(crate) fn link_changed(&mut self, before: &Link, after: &Link) {
        self.manager.set_mtu(Mtu::for_link(after.mtu));
        let is_lost = |ip| before.addresses.contains(&ip) && !after.addresses.contains(&ip);
        let bound =
            self.ports.holders().filter(|holder| matches!(holder.scope, Scope::Address(ip) if is_lost(ip)));
        let connected = self.connections.values().filter(|&&(_, ip)| is_lost(ip));
        let sinks = bound.map(|holder| &holder.sink).chain(connected.map(|(sink, _)| sink));
        let by_token: HashMap<_, _> = sinks.map(|sink| (sink.token, sink)).collect();
        by_token.into_values().for_each(|sink| sink.post(EventKind::AddressLost));
    }

    pub(crate) fn deliver_events(&mut self) {
        while let Some((connection, event)) = self.manager.poll_event() {
            let kind = match event {
                cm::Event::Request { listener, path, offer } => {
                    let Some(listener) = self.listeners.get(&listener) else { continue };
                    let id = Id::requested(listener, path, connection);
                    self.connections.insert(connection, (id.sink.clone(), path.local.ip()));
                    listener.sink.post(EventKind::Request { id, offer });
                    continue;
                }
                cm::Event::Reply(offer) => EventKind::Accepted(offer),
                cm::Event::Established => EventKind::Established,
                cm::Event::Rejected { reason, private_data } => EventKind::Rejected { reason, private_data },
                cm::Event::Unreachable => EventKind::Unreachable,
                cm::Event::Disconnected { timed_out } => EventKind::Disconnected { timed_out },
                cm::Event::TimeWaitExit => EventKind::TimeWaitExit,
                cm::Event::Resolved(offer) => EventKind::Resolved(offer),
                cm::Event::Unresolved { status, private_data } => {
                    EventKind::Unresolved { status, private_data }
                }
            };
            if let Some((sink, _)) = self.connections.get(&connection) {
                sink.post(kind);
            }
        }
    }
}
