//! Whose packet it is: the rule in Rust, and again as the program that the kernel runs.

use std::net::SocketAddr;

use super::profile::Member;
use crate::QP_RANGE;
use crate::bpf::Program;

// Offsets of 32-bit words in a datagram: a BTH, and on QP 1 a DETH and a MAD.
const DEST_QP: usize = 4;
pub(super) const PROBE_INDEX: usize = 8;
const MAD_CLASS: usize = 20;
const ATTRIBUTE: usize = 36;
/// The sender's communication id, or a SIDR request id.
const LOCAL_ID: usize = 44;
const REMOTE_ID: usize = 48;
const SERVICE: usize = 56;

const QP_MASK: u32 = 0xff_ffff;
const RANGE_MASK: u32 = QP_MASK & !(QP_RANGE - 1);
const CLASS_MASK: u32 = 0xff << 16;
const CM_CLASS: u32 = 0x07 << 16;
const ATTRIBUTE_MASK: u32 = 0xffff << 16;
const REQ: u32 = 0x10 << 16;
const REJ: u32 = 0x12 << 16;
const SIDR_REQ: u32 = 0x17 << 16;
const SIDR_REP: u32 = 0x18 << 16;

/// Only a member's oldest services are in the program, which the kernel limits in size.
pub(super) const STEERED_SERVICES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Addressee {
    Range(u16),
    Service(u32),
    Everyone,
    /// Whichever member has it: it is malformed, or not for the connection manager.
    Anyone,
    /// RoCE has no QP 0, so probes use it.
    Prober,
}

impl Addressee {
    #[inline]
    pub fn of(datagram: &[u8]) -> Addressee {
        match word(datagram, DEST_QP).map(|word| word & QP_MASK) {
            None => Addressee::Anyone,
            Some(0) => Addressee::Prober,
            Some(1) => Addressee::of_mad(datagram).unwrap_or(Addressee::Anyone),
            Some(qp) => Addressee::owner_of(qp),
        }
    }

    fn of_mad(datagram: &[u8]) -> Option<Addressee> {
        word(datagram, MAD_CLASS).filter(|word| word & CLASS_MASK == CM_CLASS)?;
        Some(match (word(datagram, ATTRIBUTE)? & ATTRIBUTE_MASK, word(datagram, REMOTE_ID)?) {
            (REQ | SIDR_REQ, _) => Addressee::Service(word(datagram, SERVICE)?),
            (SIDR_REP, _) => Addressee::owner_of(word(datagram, LOCAL_ID)?),
            (REJ, 0) => Addressee::Everyone,
            (_, id) => Addressee::owner_of(id),
        })
    }

    #[inline]
    fn owner_of(number: u32) -> Addressee {
        Addressee::Range(((number & QP_MASK) / QP_RANGE) as u16)
    }
}

#[inline]
pub(super) fn word(datagram: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*datagram.get(at..)?.first_chunk()?))
}

/// A member, and the index of its socket.
type Indexed<'a> = (&'a Member, u32);

/// The program for the group at `address`, with up to `services` services of each member.
pub(super) fn program(members: &[&Member], address: SocketAddr, services: usize) -> Program {
    let indexed: Vec<Indexed> =
        members.iter().filter_map(|&member| Some((member, member.index(address)?.into()))).collect();
    // A member that has not told its index most likely has the first that nobody else has. Where
    // there is no such socket, the kernel picks one by hash.
    let vacant = (0..).find(|index| indexed.iter().all(|(_, taken)| taken != index)).unwrap_or(0);
    let among = |indexed: &[Indexed]| by_owner(indexed, address, services, vacant);

    let probes = Program::default().load(PROBE_INDEX).answer_loaded();
    let start = Program::default().load(DEST_QP).and(QP_MASK).when(&[0], probes);
    let open: Vec<Indexed> =
        indexed.iter().copied().filter(|(member, _)| !member.profile.loopback_only).collect();
    if open.len() == indexed.len() {
        start.then(among(&indexed))
    } else {
        // A default device's socket would drop what comes from outside, even for a newcomer.
        start.when_local(among(&indexed)).then(among(&open))
    }
}

fn by_owner(indexed: &[Indexed], address: SocketAddr, services: usize, vacant: u32) -> Program {
    let claims = indexed.iter().flat_map(|&(member, index)| {
        let steered = member.services.iter().take(services).filter(|service| service.covers(address.ip()));
        steered.map(move |service| (service.id, index))
    });
    let ranges = indexed.iter().flat_map(|&(member, index)| {
        member.profile.ranges.iter().map(move |&range| (u32::from(range) * QP_RANGE, index))
    });
    let request = Program::default().load(SERVICE).look_up(claims).then(to_a_running_member(indexed, vacant));
    // Unless it answers, this leaves the receiver's id loaded, to be looked up like a QP number.
    let mad = (Program::default().load(ATTRIBUTE).and(ATTRIBUTE_MASK))
        .when(&[REQ, SIDR_REQ], request)
        .when(&[SIDR_REP], Program::default().load(LOCAL_ID).skip(1))
        .load(REMOTE_ID)
        .when(&[0], to_a_running_member(indexed, vacant));
    Program::default()
        .load(DEST_QP)
        .and(QP_MASK)
        .when(&[1], mad)
        .and(RANGE_MASK)
        .look_up(ranges)
        .answer(vacant)
}

/// Picks the sender if it is a member, since that is not stopped. Otherwise it picks at random, so that
/// a repeated request gets past a stopped member.
fn to_a_running_member(indexed: &[Indexed], vacant: u32) -> Program {
    let senders =
        indexed.iter().filter_map(|&(member, index)| Some((u32::from(member.name()?) * QP_RANGE, index)));
    Program::default()
        .when_local(Program::default().load(LOCAL_ID).and(RANGE_MASK).look_up(senders))
        .load_random_below(indexed.len().max(1) as u32)
        .look_up((0..).zip(indexed.iter().map(|&(_, index)| index)))
        .answer(vacant)
}
