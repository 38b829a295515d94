//! Connections that the communication manager makes and ends, over the same faulty link.

use std::net::SocketAddr;

use rxe_core::cm::{CommId, Event, ListenerId, Manager, Offer, Path, PortSpace, Scope, Service, Transport};
use rxe_core::{Qpn, Route};

use super::model::Life;
use super::world::{World, trace};
use crate::shared::fixture::*;

pub fn manager(host: &Host, seed: u128) -> Manager {
    Manager::new(host.qp_numbers.start.into(), Mtu::Mtu4096, host.qp_numbers.clone(), seed)
}

pub fn offer(qpn: Qpn) -> Offer {
    let mut offer = Offer::default();
    offer.qpn = qpn;
    offer
}

impl World {
    /// The end `active` connects to the next, which listens on a port named after it.
    pub fn connect_by_manager(&mut self, active: usize) {
        let passive = active + 1;
        for index in [active, passive] {
            self.ends[index].qp.as_ref().unwrap().modify(&self.steps(index)[0]).unwrap();
            self.ends[index].uses_manager = true;
        }
        let [local, remote] = [active, passive]
            .map(|index| SocketAddr::new(self.net.host(self.ends[index].host).ip, 1000 + index as u16));
        let (listener, service) = (ListenerId(passive as u64), Service::new(PortSpace::Tcp, remote.port()));
        self.managers[self.ends[passive].host].listen(listener, service, Scope::Any, Transport::Rc, 0);
        let (offer, end) = (offer(self.ends[active].qpn), &mut self.ends[active]);
        let (manager, path) = (&mut self.managers[end.host], Path::new(local, remote, end.setup.mtu));
        end.comm_id =
            Some(manager.connect(self.net.now(), PortSpace::Tcp, Transport::Rc, path, &offer).unwrap());
    }

    pub fn disconnect(&mut self, index: usize) {
        self.fail(index);
        if let Some(id) = self.ends[index].comm_id {
            self.managers[self.ends[index].host].disconnect(self.net.now(), id);
        }
    }

    pub fn serve_managers(&mut self) {
        for index in 0..self.managers.len() {
            let (host, now) = (self.net.host(index).clone(), self.net.now());
            for (route, mad) in host.mads.take() {
                self.managers[index].handle_mad(
                    now,
                    route.destination,
                    route.source,
                    &mad.try_into().unwrap(),
                );
            }
            self.managers[index].handle_timeout(now);
            while let Some((id, event)) = self.managers[index].poll_event() {
                self.on_manager_event(index, id, event);
            }
            while let Some(transmit) = self.managers[index].poll_transmit() {
                host.adapter.send_mad(&Route::new(transmit.local, transmit.remote), &transmit.mad);
            }
        }
    }

    fn on_manager_event(&mut self, host: usize, id: CommId, event: Event) {
        let now = self.net.now();
        let index = match event {
            Event::Request { id: request, .. } => request.listener.0 as usize,
            _ => self
                .ends
                .iter()
                .position(|end| end.comm_id == Some(id))
                .expect("an event names no connection"),
        };
        trace!(self, "end {index} hears from its manager");
        match event {
            Event::Request { .. } => {
                assert_eq!(self.ends[index].comm_id.replace(id), None, "a request is reported twice");
                self.make_ready(index, id);
                self.managers[host].accept(now, id, &offer(self.ends[index].qpn)).unwrap();
            }
            Event::Accepted(_) => {
                self.make_ready(index, id);
                self.managers[host].confirm(now, id).unwrap();
                self.ends[index].life = Life::Connected;
            }
            Event::Established if self.ends[index].life == Life::Connecting => {
                self.ends[index].life = Life::Connected
            }
            // A wrong request of the peer's has overtaken its RTU.
            Event::Established => assert!(self.ends[index].is_excused),
            Event::Disconnected { timed_out: false } if self.ends[index].is_excused => {
                self.disconnect(index);
                self.managers[host].release(now, id);
                self.ends[index].comm_id = None;
            }
            event => panic!("end {index} gets {event:?} from its manager"),
        }
    }

    /// Takes the QP to RTS on the terms that the managers agreed.
    fn make_ready(&mut self, index: usize, id: CommId) {
        let (path, terms) = self.managers[self.ends[index].host].terms(id).unwrap();
        let [_, rtr, rts] = self.ends[index].setup.steps(path.remote.ip(), terms.remote_qpn);
        let qp = self.ends[index].qp.as_ref().unwrap();
        qp.modify(&rtr.rq_psn(terms.receive_psn).path_mtu(path.mtu)).unwrap();
        qp.modify(&rts.sq_psn(terms.send_psn)).unwrap();
        self.ends[index].next_psn = terms.send_psn;
    }
}
