//! Links a device's connection manager to the program's [`Id`]s, and routes its events to them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use rxe_core::Instant;
use rxe_core::cm::{CommId, ListenerId, Manager, Requested, Scope, Service, Transport};
use urxe_runtime::driver::{Engine, gsi};
use urxe_runtime::observe::stat::IdSnapshot;

use super::channel::EventSink;
use super::ports::Ports;
use super::{EventKind, Id, PortSpace};
use crate::verbs::{Context, QpType};

/// What a listener passes on to the id of each new connection request.
pub(super) struct Listener {
    pub sink: Arc<EventSink>,
    pub device: Context,
    pub space: PortSpace,
    pub qp_type: QpType,
}

struct Connection {
    sink: Arc<EventSink>,
    /// False until the program accepts the request, because until then it may confuse the new id with its
    /// listener. As on Linux, the id gets no events meanwhile, and accepting fails if the peer has left.
    takes_events: bool,
}

#[derive(Default)]
pub(super) struct Ids {
    pub ports: Ports,
    listeners: HashMap<ListenerId, Listener>,
    connections: HashMap<CommId, Connection>,
}

/// A device's connection manager and its ids, borrowed under their lock.
pub(super) struct Agent<'a> {
    pub manager: &'a mut Manager,
    pub ids: &'a mut Ids,
}

pub(super) trait WithIds {
    fn with_ids<T>(&self, work: impl FnOnce(&mut Agent<'_>, Instant) -> T) -> T;
}

impl WithIds for Engine {
    fn with_ids<T>(&self, work: impl FnOnce(&mut Agent<'_>, Instant) -> T) -> T {
        self.with_agent(|agent, now| {
            let ids: &mut dyn Any = &mut **agent.ids.get_or_insert_with(|| Box::new(Ids::default()));
            let ids = ids.downcast_mut().expect("only this module sets the ids");
            work(&mut Agent { manager: &mut agent.manager, ids }, now)
        })
    }
}

pub(super) fn transport_of(qp_type: QpType) -> Transport {
    match qp_type {
        QpType::Uc => Transport::Uc,
        QpType::Ud => Transport::Ud,
        QpType::XrcSend | QpType::XrcRecv => Transport::Xrc,
        _ => Transport::Rc,
    }
}

impl Agent<'_> {
    pub(super) fn listen(&mut self, listener: Listener, service: Service, scope: Scope, backlog: usize) {
        let id = ListenerId(listener.sink.token);
        self.manager.listen(id, service, scope, transport_of(listener.qp_type), backlog);
        self.ids.listeners.insert(id, listener);
    }

    pub(super) fn unbind(&mut self, id: ListenerId, service: Service) {
        self.manager.stop_listening(id, service);
        self.ids.listeners.remove(&id);
        self.ids.ports.release(service, id.0);
    }

    pub(super) fn attach(&mut self, connection: CommId, sink: &Arc<EventSink>) {
        self.ids.connections.insert(connection, Connection { sink: sink.clone(), takes_events: true });
    }

    pub(super) fn note_accepted(&mut self, connection: CommId) {
        self.ids.connections.entry(connection).and_modify(|it| it.takes_events = true);
    }

    pub(super) fn release(&mut self, now: Instant, connection: CommId) {
        if self.ids.connections.remove(&connection).is_some() {
            self.manager.release(now, connection);
        }
    }
}

impl gsi::Ids for Ids {
    fn release_all(&mut self, manager: &mut Manager, now: Instant) {
        self.connections.drain().for_each(|(connection, _)| manager.release(now, connection));
    }

    /// Posts each id's final event. A wildcard listener gets none, and carries on with the other devices.
    fn device_removed(&mut self) {
        let sinks = self.ports.bound_to_an_address().chain(self.connections.values().map(|it| &it.sink));
        let by_token: HashMap<_, _> = sinks.map(|sink| (sink.token, sink)).collect();
        by_token.into_values().for_each(|sink| sink.post(EventKind::DeviceRemoved));
        self.connections.values_mut().for_each(|it| it.takes_events = false);
    }

    /// Lists the ids that listen, and those whose peer's connection parameters are known.
    fn inspect(&self, manager: &Manager) -> Vec<IdSnapshot> {
        let listens = |&(_, _, token): &_| self.listeners.contains_key(&ListenerId(token));
        let listening = self.ports.holders().filter(listens).map(|(service, address, _)| IdSnapshot {
            port_space: service.low_bits() >> 16,
            local: (address, service.port()).into(),
            remote: None,
        });
        let connected = self.connections.iter().filter_map(|(&id, Connection { sink, .. })| {
            let (path, _) = manager.terms(id)?;
            Some(IdSnapshot { port_space: sink.space as u32, local: path.local, remote: Some(path.remote) })
        });
        listening.chain(connected).collect()
    }

    fn deliver_events(&mut self, manager: &mut Manager) {
        while let Some((connection, event)) = manager.poll_event() {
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
