//! A device's *place* is its socket's index in a `SO_REUSEPORT` group, together with the keys that are to be steered
//! there. Each device publishes its place as abstract socket names, which others can list even while it is stopped.

use std::net::SocketAddr;

use super::names::Listing;
use super::steering::Key;
use super::tunnel::as_ipv6;

/// With the member's first range, this many keys fill the 108 bytes of a name. More keys take more names.
const KEYS_A_NAME: usize = 6;
const START: &str = "place/";

/// Stands for an address and its scope in a name. Two that collide only cause some forwarding.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct GroupId(u32);

impl GroupId {
    pub fn of(address: SocketAddr) -> GroupId {
        const PRIME: u128 = (1 << 32) - 5;
        let scope = if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 };
        GroupId(((as_ipv6(address.ip()).to_bits() ^ u128::from(scope) << 80) % PRIME) as u32)
    }
}

/// What one published name says.
pub(super) struct Place {
    pub name: String,
    pub group: GroupId,
    pub index: u16,
    /// The first key is always the member's first range, which identifies the member.
    pub keys: Vec<Key>,
}

impl Place {
    /// Returns the names that publish a member's index, its first range and its other keys.
    pub fn names(group: GroupId, index: u16, first_range: u16, keys: &[Key]) -> Vec<String> {
        let spell = |key: &Key| match key {
            Key::Range(range) => format!("/r{range:x}"),
            Key::Service(service) => format!("/s{service:x}"),
        };
        let start = format!("{START}{:x}/{index}{}", group.0, spell(&Key::Range(first_range)));
        let chunks = keys.chunks(KEYS_A_NAME).chain(keys.is_empty().then_some(keys));
        chunks.map(|keys| start.clone() + &keys.iter().map(spell).collect::<String>()).collect()
    }

    pub fn list(listing: &Listing) -> Vec<Place> {
        listing.after(START).into_iter().filter_map(Place::parse).collect()
    }

    fn parse(name: &str) -> Option<Place> {
        let key = |text: &str| match text.split_at_checked(1)? {
            ("r", range) => u16::from_str_radix(range, 16).ok().map(Key::Range),
            (_, service) => u32::from_str_radix(service, 16).ok().map(Key::Service),
        };
        let mut parts = name.split('/');
        Some(Place {
            name: format!("{START}{name}"),
            group: GroupId(u32::from_str_radix(parts.next()?, 16).ok()?),
            index: parts.next()?.parse().ok()?,
            keys: parts.map(key).collect::<Option<_>>()?,
        })
    }
}
