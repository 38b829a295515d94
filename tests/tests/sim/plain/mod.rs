//! A second kind of host: a plain RoCE RC stack, as unforgiving as kernel rxe and cards are known to be.
//!
//! The stack shares the wire format with `rxe-core`, and no logic. It acknowledges only when asked, drops early
//! packets, and recovers by going back. Beside each of its QPs a referee holds urxe's packets against the rules
//! of the wire. The programs on both sides make no wrong request, so whatever would get a fatal NAK fails the test.

mod host;
mod packet;
mod referee;
mod requester;
mod responder;
mod tests;

use std::time::Duration;

use fastrand::Rng;

pub use host::{PlainHost, PlainQp};
pub use packet::Request;
pub use responder::Message;

use crate::random::pick;

/// The ways in which other stacks differ from each other.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// The credit code in each ACK.
    pub credits: u8,
    /// How long the requester waits for an answer before it goes back.
    pub timeout: Duration,
    /// If true, the requester asks for an ACK of each message; otherwise only of the last that it can send.
    pub asks_for_each_message: bool,
    /// If true, the ACK of a duplicate carries the latest PSN of all; otherwise that of the last SEND or
    /// WRITE.
    pub acks_latest_psn: bool,
    /// If true, the packet behind one that has had an RNR NAK gets a sequence NAK.
    pub naks_after_rnr: bool,
    /// If true, the answer to a READ that is repeated from an offset begins with a First packet; otherwise
    /// with a Middle one.
    pub restarts_responses: bool,
    /// If true, an old ACK between two responses of a READ makes the next response complete it, with only
    /// part of its data.
    pub loses_place_in_read: bool,
}

impl Habits {
    pub const KERNEL: Self = Self {
        credits: 0x1f,
        timeout: Duration::from_millis(67),
        asks_for_each_message: true,
        acks_latest_psn: false,
        naks_after_rnr: true,
        restarts_responses: false,
        loses_place_in_read: true,
    };

    pub fn random(rng: &mut Rng) -> Self {
        let any_credits = rng.u8(..0x20);
        Self {
            credits: pick(rng, &[0x1f, 0x1f, 0x1e, any_credits]),
            timeout: Duration::from_millis(pick(rng, &[4, 17, 67])),
            asks_for_each_message: rng.bool(),
            acks_latest_psn: rng.bool(),
            naks_after_rnr: rng.bool(),
            restarts_responses: rng.bool(),
            // A link that reorders packets can put an ACK there, whatever urxe does.
            loses_place_in_read: false,
        }
    }
}
