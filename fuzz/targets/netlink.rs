//! Any bytes as an RDMA netlink request, and the replies to it.

#![no_main]

// The C ABI's crate is a `cdylib`, which nothing can link to.
#[allow(dead_code)]
#[path = "../../preload/src/netlink/message.rs"]
mod message;

use libfuzzer_sys::fuzz_target;
use message::{Attribute, Attributes, Request};

const HEADER: usize = 16;
const PORT_ID: u32 = 77;

fuzz_target!(|bytes: &[u8]| {
    let Some(request) = Request::parse(bytes, PORT_ID) else { return };
    let attributes = &bytes[HEADER..word(bytes, 0) as usize];
    for wanted in [Attribute::DevIndex, Attribute::PortIndex, Attribute::StatResource] {
        assert_eq!(request.u32(wanted), find(attributes, wanted as u16));
    }

    let part = Attributes::default().bytes(Attribute::DevName, attributes).u32(Attribute::DevIndex, 9);
    let replies = request.reply(Ok(vec![part]));
    let echoed = Request::parse(&replies[0], PORT_ID).expect("a reply parses");
    assert_eq!((echoed.command, echoed.u32(Attribute::DevIndex)), (request.command, Some(9)));
    for reply in replies.iter().chain(&request.reply(Err(libc::EINVAL))) {
        assert!(reply.len().is_multiple_of(4));
        assert_eq!([0, 8, 12].map(|at| word(reply, at)), [reply.len() as u32, word(bytes, 8), PORT_ID]);
    }
});

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(bytes[at..at + 4].try_into().unwrap())
}

/// The value of the first attribute of type `wanted`, by netlink's rules: the list ends at an attribute whose
/// length is impossible, a type's top two bits are flags, and a value lies within its attribute.
fn find(attributes: &[u8], wanted: u16) -> Option<u32> {
    let mut at = 0;
    while at + 4 <= attributes.len() {
        let [len, kind] = [at, at + 2].map(|at| u16::from_ne_bytes([attributes[at], attributes[at + 1]]));
        let len = usize::from(len);
        if len < 4 || at + len > attributes.len() {
            break;
        }
        if kind & 0x3fff == wanted {
            return (len >= 8).then(|| word(attributes, at + 4));
        }
        at += len.next_multiple_of(4);
    }
    None
}
