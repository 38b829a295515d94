//! The one list of the connection manager's events.

use super::{ListenerId, Offer, Path, Reason};

/// Defines the enum of events for one type of a request's id, with a conversion from the manager's own.
///
/// The device's public enum holds a type that this crate cannot name. An alias of a generic enum
/// would do, but programs could not import its variants.
#[macro_export]
macro_rules! cm_events {
    ($(#[$meta:meta])* pub enum $name:ident with id $id:ty) => {
        $crate::cm_events! {
            @define $(#[$meta])* $name, $id;
            /// The listener accepted. Ready the QP and confirm, which completes the connection.
            Accepted(offer: Offer),
            /// The peer confirmed what this side accepted.
            Established,
            /// The peer refused or abandoned the connection before it was established.
            Rejected {
                /// Why.
                reason: Reason,
                /// What the peer rejected with, padded with zeros.
                private_data: Vec<u8>,
            },
            /// The peer never answered.
            Unreachable,
            /// The connection has ended. If the peer ended it, it waits for this side to disconnect too.
            Disconnected {
                /// This side ended it, and the peer never answered.
                timed_out: bool,
            },
            /// The packets of an ended connection have had time to leave the network.
            TimeWaitExit,
            /// A UD service answered with its QP number and Q_Key. The id's address vector leads there.
            Resolved(offer: Offer),
            /// A UD service refused.
            Unresolved {
                /// 1 if nobody listens, 2 if the program said no.
                status: u8,
                /// What the peer rejected with, padded with zeros.
                private_data: Vec<u8>,
            },
            /// Linux's event for the failover of a bond. urxe raises none: an id outlives the loss of its address.
            AddressLost,
            /// A value that the program has posted to the id.
            User(value: u64),
            /// The id's device has gone for good. All that is left to do is to destroy the id.
            DeviceRemoved,
        }
    };
    (
        @define $(#[$meta:meta])* $name:ident, $id:ty;
        $(
            $(#[$doc:meta])* $variant:ident
            $(($value:ident: $type:ty))?
            $({ $($(#[$field_doc:meta])* $field:ident: $field_type:ty,)* })?,
        )*
    ) => {
        $(#[$meta])*
        pub enum $name {
            /// A peer asks this listener for a connection, or for a UD service's QP.
            Request {
                /// The new id, on the listener's channel. Accept or reject with it; dropping it rejects.
                id: $id,
                /// What the peer offers.
                offer: Offer,
            },
            $($(#[$doc])* $variant $(($type))? $({ $($(#[$field_doc])* $field: $field_type,)* })?,)*
        }

        impl $name {
            /// Gives `None` if `make_id` does.
            #[allow(dead_code)]
            pub(crate) fn from_manager(
                event: $crate::cm::Event,
                make_id: impl FnOnce($crate::cm::Requested) -> Option<$id>,
            ) -> Option<Self> {
                Some(match event {
                    $crate::cm::Event::Request { id, offer } => Self::Request { id: make_id(id)?, offer },
                    $(
                        $crate::cm::Event::$variant $(($value))? $({ $($field),* })? =>
                            Self::$variant $(($value))? $({ $($field),* })?,
                    )*
                })
            }
        }
    };
}

/// Where a request has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Requested {
    pub listener: ListenerId,
    pub path: Path,
}

cm_events! {
    /// Something that happened to a connection.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Event with id Requested
}
