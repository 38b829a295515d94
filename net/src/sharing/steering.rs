//! The program with which the kernel picks a socket of a `SO_REUSEPORT` group. It follows [`urxe_route::Addressee`].

use urxe_route::addressee::{QP_MASK, attribute, offset};

use crate::bpf::Program;
use crate::{GSI, QP_RANGE};

const RANGE_MASK: u32 = QP_MASK & !(QP_RANGE - 1);
/// A BTH for QP 0, with an opcode that is left to manufacturers. The index of a socket follows.
const PROBE: [u8; 8] = [0xff, 0, 0, 0, 0, 0, 0, 0];

/// What a packet is steered by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Range(u16),
    Service(u32),
}

/// Builds a program that sends the packets of each key to its index. Any other packet goes to a random one of
/// `sockets`, so that a repeated request gets past a stopped process.
pub(super) fn program(table: &[(Key, u16)], sockets: usize) -> Program {
    let ranges = table.iter().filter_map(|&(key, index)| match key {
        Key::Range(range) => Some((u32::from(range) * QP_RANGE, index.into())),
        Key::Service(_) => None,
    });
    let services = table.iter().filter_map(|&(key, index)| match key {
        Key::Service(service) => Some((service, index.into())),
        Key::Range(_) => None,
    });
    let anyone = Program::default().load_random_below(sockets.max(1) as u32).ret_loaded();
    let request = Program::default().load(offset::SERVICE).look_up(services).then(anyone.clone());
    // Unless this part returns, it leaves the receiver's communication id loaded, to be looked up like a QP number.
    let mad = (Program::default().load(offset::ATTRIBUTE).and(attribute::MASK))
        .when(&[attribute::REQ, attribute::SIDR_REQ], request)
        .when(&[attribute::SIDR_REP], Program::default().load(offset::LOCAL_ID).skip(1))
        .load(offset::REMOTE_ID);
    (Program::default().load(offset::DEST_QP).and(QP_MASK))
        .when(&[0], Program::default().load(PROBE.len()).ret_loaded())
        .when(&[GSI], mad)
        .and(RANGE_MASK)
        .look_up(ranges)
        .then(anyone)
}

/// Builds a steering probe: a datagram that the program sends to the socket with `index`. If there is no such socket,
/// the kernel picks one by hash. So whichever socket gets it has that index or a lower one.
pub(super) fn probe(index: u16) -> Vec<u8> {
    [&PROBE[..], &u32::from(index).to_be_bytes()].concat()
}

pub(super) fn probed_index(datagram: &[u8]) -> Option<u16> {
    u32::from_be_bytes(datagram.strip_prefix(&PROBE)?.try_into().ok()?).try_into().ok()
}
