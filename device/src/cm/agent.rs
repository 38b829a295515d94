//! The connection manager of one running device: the state machine, and the ids that it serves.

use std::collections::HashMap;
use std::sync::Arc;

use rxe_core::cm::{CommId, ListenerId, Manager, Requested, Scope, Service, Transport};
use rxe_core::{Instant, Mtu};
use urxe_net::{Link, Port, QP_RANGE};

use super::channel::EventSink;
use super::ports::Ports;
use super::probes::Probes;
use super::{EventKind, Id, PortSpace};
use crate::stat::IdSnapshot;
use crate::verbs::{Context, QpType, guid};

/// What the id of a new request is made from.
pub(super) struct Listener {
    pub sink: Arc<EventSink>,
    pub device: Context,
    pub space: PortSpace,
    pub qp_type: QpType,
}

struct Connection {
    sink: Arc<EventSink>,
    /// Until the program accepts a request, it may not have told the new id from its listener. So, as
    /// on Linux, the id gets no event, and accepting fails if the peer has left.
    takes_events: bool,
}

pub(crate) struct Agent {
    pub(crate) manager: Manager,
    pub(super) ports: Ports,
    probes: Probes,
    listeners: HashMap<ListenerId, Listener>,
    connections: HashMap<CommId, Connection>,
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

    pub(super) fn attach(&mut self, connection: CommId, sink: &Arc<EventSink>) {
        self.connections.insert(connection, Connection { sink: sink.clone(), takes_events: true });
    }

    pub(super) fn note_accepted(&mut self, connection: CommId) {
        self.connections.entry(connection).and_modify(|it| it.takes_events = true);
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
        self.manager.keep_alive(now);
        self.probes.handle_timeout(now, port, &mut self.manager);
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.manager.deadline().min(self.manager.keepalive_deadline()).min(self.probes.deadline)
    }

    pub(crate) fn neighbour_gone(&mut self, now: Instant, port: &Port, qp_range: u32) {
        self.manager.peer_died(now, |address| port.is_local(address), qp_range);
    }

    /// As on Linux, an id gets no event when its address goes, and works again when the address returns.
    pub(crate) fn link_changed(&mut self, after: &Link) {
        self.manager.set_mtu(Mtu::for_link(after.mtu));
    }

    /// It is the last event of an id. A wildcard listener gets none, and goes on with the other devices.
    pub(crate) fn device_removed(&mut self) {
        let sinks = self.ports.bound_to_an_address().chain(self.connections.values().map(|it| &it.sink));
        let by_token: HashMap<_, _> = sinks.map(|sink| (sink.token, sink)).collect();
        by_token.into_values().for_each(|sink| sink.post(EventKind::DeviceRemoved));
        self.connections.values_mut().for_each(|it| it.takes_events = false);
    }

    /// The ids that listen, and those that have a peer's offer.
    pub(crate) fn inspect(&self) -> Vec<IdSnapshot> {
        let listens = |&(_, _, token): &_| self.listeners.contains_key(&ListenerId(token));
        let listening = self.ports.holders().filter(listens).map(|(service, address, _)| IdSnapshot {
            port_space: service.low_bits() >> 16,
            local: (address, service.port()).into(),
            remote: None,
        });
        let connected = self.connections.iter().filter_map(|(&id, Connection { sink, .. })| {
            let (path, _) = self.manager.terms(id)?;
            Some(IdSnapshot { port_space: sink.space as u32, local: path.local, remote: Some(path.remote) })
        });
        listening.chain(connected).collect()
    }

    /// Has the death of a peer on this host reported, and another host that stays silent probed for whether any
    /// device runs there.
    pub(crate) fn watch_peers(&mut self, now: Instant, port: &Port) {
        while let Some((address, qp_range)) = self.manager.poll_new_peer() {
            port.watch_neighbour(address, qp_range);
        }
        while let Some(connection) = self.manager.poll_asker() {
            self.probes.watch(now, connection, &self.manager, port);
        }
    }

    pub(crate) fn deliver_events(&mut self) {
        while let Some((connection, event)) = self.manager.poll_event() {
            let mut sink =
                self.connections.get(&connection).filter(|it| it.takes_events).map(|it| it.sink.clone());
            let kind = EventKind::from_manager(event, |Requested { listener, path }| {
                let listener = self.listeners.get(&listener)?;
                let id = Id::requested(listener, path, connection);
                let record = Connection { sink: id.sink.clone(), takes_events: false };
                self.connections.insert(connection, record);
                sink = Some(listener.sink.clone());
                Some(id)
            });
            if let (Some(sink), Some(kind)) = (sink, kind) {
                sink.post(kind);
            }
        }
    }
}
