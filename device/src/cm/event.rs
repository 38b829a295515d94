//! The events that an event channel delivers.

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

rxe_core::cm_events! {
    /// What happened to an id. The new id of a connection request gets no events until it is accepted.
    #[derive(Debug)]
    #[non_exhaustive]
    pub enum EventKind with id Id
}
