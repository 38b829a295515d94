//! Helpers that inject packets into an end, and return what it has sent.

use rxe_core::wire::{Body, Header, Reth, Service, Syndrome};
use rxe_core::{Qpn, Route};

use crate::network::Frame;
use crate::shared::fixture::*;
use crate::shared::forge::packet;

/// Returns two ends that have found each other to be urxe. The first has used no PSN.
pub fn agreed_pair(setup: Setup) -> (Net, End, End) {
    let (net, a, b) = pair(setup);
    assert_eq!(b.perform(a.write_at(0), 0), Success);
    net.run(std::time::Duration::from_micros(100));
    (net, a, b)
}

/// Returns two ends that take each other for another stack, for as long as the link keeps its filter.
pub fn strange_pair(setup: Setup) -> (Net, End, End) {
    let (net, a, b) = pair(setup);
    net.filter(|frame| frame.header().dest_qp != Qpn::GSI);
    (net, a, b)
}

impl End {
    /// Returns the PSN `number` packets after this end's first.
    pub fn psn(&self, number: u32) -> Psn {
        Psn::new(self.setup.psn) + number
    }

    pub fn reth(&self, offset: u64, length: u32) -> Reth {
        Reth { remote: self.memory.remote(offset), length }
    }

    pub fn route_from_peer(&self) -> Route {
        let is_first = self.host.ip == self.net.host(0).ip;
        Route::new(self.net.host(is_first.into()).ip, self.host.ip)
    }

    /// Injects an RC packet as if from the peer, and returns what this end sends at once in reply.
    pub fn hear(&self, number: u32, body: Body, payload: &[u8]) -> Vec<(u32, Body)> {
        let header =
            Header { ack_request: true, ..Header::new(Service::Rc, self.qp.qpn(), self.psn(number), body) };
        let before = self.packets().len();
        self.net.inject(Frame::sealed(self.route_from_peer(), packet(&header, payload)));
        self.net.settle();
        self.packets().split_off(before)
    }

    pub fn headers(&self) -> Vec<Header> {
        self.net.record().iter().filter(|sent| sent.sender == self.qp.qpn()).map(|sent| sent.header).collect()
    }

    /// Returns all that this end has sent, each packet with its PSN counted from the first.
    pub fn packets(&self) -> Vec<(u32, Body)> {
        self.headers().iter().map(|header| (header.psn.since(self.psn(0)) as u32, header.body)).collect()
    }
}

/// The ACKs and NAKs among `packets`.
pub fn syndromes(packets: &[(u32, Body)]) -> Vec<(u32, Syndrome)> {
    let syndrome =
        |&(number, body): &_| if let Body::Ack(aeth) = body { Some((number, aeth.syndrome)) } else { None };
    packets.iter().filter_map(syndrome).collect()
}
