//! What a channel reports.

use super::{Id, Offer, Reason};

/// Something that happened to an [`Id`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The id's [`Id::token`].
    pub token: u64,
    /// What happened.
    pub kind: EventKind,
}

/// What happened to an id.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// A peer asks this listener for a connection, or for a UD service's QP.
    Request {
        /// The new id, on the listener's channel. Accept or reject with it; dropping it rejects.
        id: Id,
        /// What the peer offers.
        offer: Offer,
    },
    /// The listener accepted. [`Id::confirm`] completes the connection.
    Accepted(Offer),
    /// The peer confirmed what this side accepted.
    Established,
    /// The peer refused or abandoned the connection before it was established.
    Rejected {
        /// Why.
        reason: Reason,
        /// What the peer passed to [`Id::reject`], padded with zeros.
        private_data: Vec<u8>,
    },
    /// The peer never answered.
    Unreachable,
    /// The connection has ended. If the peer ended it, it waits for [`Id::disconnect`] here.
    Disconnected {
        /// This side ended it, and the peer never answered.
        timed_out: bool,
    },
    /// The packets of an ended connection have had time to leave the network.
    TimeWaitExit,
    /// A UD service answered with its QP number and Q_Key. [`Id::address_vector`] leads there.
    Resolved(Offer),
    /// A UD service refused.
    Unresolved {
        /// 1 if nobody listens, 2 if the program said no.
        status: u8,
        /// What the peer passed to [`Id::reject`], padded with zeros.
        private_data: Vec<u8>,
    },
    /// The device has lost the id's local address.
    AddressLost,
    /// The value given to [`Id::post`].
    User(u64),
}
