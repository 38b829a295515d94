//! Recognises a QP's own multicast when the network stack loops it back, for `IBV_QP_CREATE_BLOCK_SELF_MCAST_LB`.

use std::net::IpAddr;

use super::Packet;
use crate::wire::Service;
use crate::{Qpn, Target};

/// The addresses from which a QP has sent to any group. The source QP number alone would not do, since a QP on
/// another host may have the same one.
#[derive(Default)]
pub(super) struct OwnMulticast {
    sources: Vec<IpAddr>,
}

impl OwnMulticast {
    /// Records where a send that is being posted will come from.
    pub fn note(&mut self, target: &Target) {
        if let Target::Datagram(to) = target
            && to.route.destination.is_multicast()
            && !self.sources.contains(&to.route.source)
        {
            self.sources.push(to.route.source);
        }
    }

    /// Returns true if `packet` is a multicast that the QP, whose number is `qpn`, has sent itself.
    pub fn includes(&self, Packet { header, route, .. }: &Packet<'_>, qpn: Qpn) -> bool {
        route.destination.is_multicast()
            && matches!(header.service, Service::Ud { source_qp, .. } if source_qp == qpn)
            && self.sources.contains(&route.source)
    }
}

#[test]
fn a_qp_of_the_same_number_on_another_host_is_not_blocked() {
    use crate::wire::{Body, Header, Position};
    use crate::{Destination, Extra, Psn, Route};

    let (qpn, mut own) = (Qpn::new(0x4007), OwnMulticast::default());
    let routes = [1, 2].map(|host| Route::new([192, 0, 2, host].into(), [239, 1, 2, 3].into()));
    own.note(&Target::Datagram(Destination::new(routes[0], Qpn::MULTICAST, 0)));
    let (service, body) = (Service::Ud { qkey: 0, source_qp: qpn }, Body::Send(Position::Only, Extra::None));
    let header = Header::new(service, Qpn::MULTICAST, Psn::default(), body);
    let packet =
        |route| Packet { route, identification: 0, len: 0, header, payload: &[], socket: Default::default() };
    assert_eq!(routes.each_ref().map(|route| own.includes(&packet(route), qpn)), [true, false]);
}
