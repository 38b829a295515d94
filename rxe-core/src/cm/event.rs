//! Defines the connection manager's events once, for both this crate and the public API.

use super::{ListenerId, Offer, Path, Reason};

/// Defines an event enum whose `Request` holds an id of type `$id`, with a conversion from the manager's
/// enum.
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
                /// The reason code.
                reason: Reason,
                /// The private data of the rejection, padded with zeros.
                private_data: Vec<u8>,
            },
            /// The peer never answered.
            Unreachable,
            /// The connection has ended. A peer that ended it waits for this side to disconnect too.
            Disconnected {
                /// True if this side ended the connection and the peer never answered.
                timed_out: bool,
            },
            /// The packets of an ended connection have had time to leave the network.
            TimeWaitExit,
            /// A UD service answered with its QP number and Q_Key. Reach it with the id's address vector.
            Resolved(offer: Offer),
            /// A UD service refused.
            Unresolved {
                /// 1 if nobody listens, 2 if the listener rejected the request.
                status: u8,
                /// The private data of the rejection, padded with zeros.
                private_data: Vec<u8>,
            },
            /// Linux raises this when a bond fails over. urxe never does, since an id outlives the loss of
            /// its address.
            AddressLost,
            /// A value that the program has posted to the id.
            User(value: u64),
            /// The id's device has been removed. The id can now only be destroyed.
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
            /// Converts the manager's event. Returns `None` if `make_id` does.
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

/// The listener and the path on which a connection request arrived.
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
