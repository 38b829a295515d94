//! Which GID index each address has.
//!
//! Programs look an index up once and use it for every later QP and address handle. So an address keeps its index,
//! leaves an empty entry when it goes, and gets the same index back unless a new address has taken it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use crate::{ProcessLocal, lock};

/// The entry of a GID index that has no address.
const EMPTY: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
/// Programs expect the link-local address at index 0 and the IPv4 address at index 1.
const RESERVED: usize = 2;

/// The indexes of one device's addresses, which outlast the closing of its port. Clones share them.
#[derive(Clone, Default)]
pub struct GidIndexes(Arc<ProcessLocal<Mutex<Layout>>>);

impl GidIndexes {
    /// Returns the stored layout. A forked child gets an empty one.
    pub(crate) fn load(&self) -> Layout {
        self.0.get().map(|layout| lock(layout).clone()).unwrap_or_default()
    }

    pub(crate) fn store(&self, new: &Layout) {
        if let Some(layout) = self.0.get() {
            lock(layout).clone_from(new);
        }
    }
}

impl fmt::Debug for GidIndexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load().fmt(f)
    }
}

/// The addresses that a device has now, each list in order of preference.
pub(crate) struct Present {
    /// The addresses of the device's interface. Only these can have a reserved index.
    pub own: Vec<IpAddr>,
    /// The addresses of other interfaces, which only the default device has.
    pub foreign: Vec<IpAddr>,
    /// True if no link-local address is about to come, so that another address may take index 0 in its place.
    pub is_settled: bool,
    /// Index 0 is for the IPv4 address too, and no IPv6 address stands in for that.
    pub ipv4_gid0: bool,
}

/// The address that each index has, or had last.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout(Vec<Option<IpAddr>>);

impl Layout {
    /// Gives each new address an index, and returns the GID table.
    pub fn update(&mut self, present: &Present) -> Vec<IpAddr> {
        let is_first = self.0.is_empty();
        self.0.resize(self.0.len().max(RESERVED), None);
        if present.own.is_empty() {
            return Vec::new();
        }
        let all = || present.own.iter().chain(&present.foreign).copied();
        let occupant = |last: Option<IpAddr>| last.filter(|&last| all().any(|address| address == last));
        let new: Vec<_> = present.own.iter().copied().filter(|&own| !self.0.contains(&Some(own))).collect();
        let find_new = |kind| new.iter().copied().find(|&address| Kind::of(address) == kind);
        let first_own = |is_ipv6| present.own.iter().copied().find(|own| own.is_ipv6() == is_ipv6);

        let (kinds, stand_ins) = match present.ipv4_gid0 {
            true => ([Kind::Ipv4; RESERVED], [None; RESERVED]),
            false => (
                [Kind::LinkLocal, Kind::Ipv4],
                [
                    first_own(true).or(first_own(false)).filter(|_| present.is_settled),
                    // On an interface that is being set up, the IPv4 address often comes last.
                    first_own(true).filter(|_| is_first && present.is_settled),
                ],
            ),
        };
        for ((last, kind), stand_in) in self.0.iter_mut().zip(kinds).zip(stand_ins) {
            let successor = last.map_or(stand_in, |last| find_new(Kind::of(last)));
            *last = occupant(*last).or(find_new(kind)).or(successor).or(*last);
        }
        for address in all() {
            if !self.0.contains(&Some(address)) {
                match self.0[RESERVED..].iter_mut().find(|last| occupant(**last).is_none()) {
                    Some(vacant) => *vacant = Some(address),
                    None => self.0.push(Some(address)),
                }
            }
        }
        let mut table: Vec<_> = self.0.iter().map(|&last| occupant(last).unwrap_or(EMPTY)).collect();
        while table.pop_if(|gid| *gid == EMPTY).is_some() {}
        table
    }
}

/// A reserved index passes only to an address that reaches the same peers.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ipv4,
    /// Also `::1`, which takes that part on loopback.
    LinkLocal,
    RoutedIpv6,
}

impl Kind {
    fn of(address: IpAddr) -> Kind {
        match address {
            IpAddr::V4(_) => Kind::Ipv4,
            _ if is_link_local(address) || address.is_loopback() => Kind::LinkLocal,
            _ => Kind::RoutedIpv6,
        }
    }
}

pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn present(own: Vec<IpAddr>, is_settled: bool) -> Present {
        Present { own, foreign: Vec::new(), is_settled, ipv4_gid0: false }
    }

    /// Each step has the interface's addresses, and the table that must follow from them.
    #[track_caller]
    fn check(steps: &[(&str, &str)]) {
        let parse = |list: &str| Vec::from_iter(list.split_whitespace().map(|ip| ip.parse().unwrap()));
        let mut layout = Layout::default();
        for (addresses, table) in steps {
            let (addresses, is_settled) =
                addresses.strip_prefix("down").map_or((*addresses, true), |rest| (rest, false));
            assert_eq!(layout.update(&present(parse(addresses), is_settled)), parse(table), "{addresses}");
        }
    }

    #[test]
    fn an_address_that_returns_has_its_old_index() {
        check(&[
            ("fe80::1 10.0.0.1 fd00::1 fd00::2", "fe80::1 10.0.0.1 fd00::1 fd00::2"),
            ("10.0.0.1", ":: 10.0.0.1"),
            ("10.0.0.1 fd00::2", ":: 10.0.0.1 :: fd00::2"),
            ("", ""),
            ("fe80::1 10.0.0.1 fd00::3 fd00::2 fd00::1", "fe80::1 10.0.0.1 fd00::1 fd00::2 fd00::3"),
        ]);
    }

    #[test]
    fn a_reserved_index_passes_only_to_a_new_address_of_its_kind() {
        check(&[
            ("fe80::1 10.0.0.1 10.0.0.2", "fe80::1 10.0.0.1 10.0.0.2"),
            ("10.0.0.2 fd00::1", ":: :: 10.0.0.2 fd00::1"),
            ("fe80::9 10.0.0.2 10.0.0.3 fd00::1", "fe80::9 10.0.0.3 10.0.0.2 fd00::1"),
        ]);
    }

    #[test]
    fn an_address_that_stands_in_keeps_both_its_indexes() {
        check(&[
            ("10.0.0.1", "10.0.0.1 10.0.0.1"),
            ("10.0.0.2", "10.0.0.2 10.0.0.2"),
            ("fe80::1 10.0.0.2", "10.0.0.2 10.0.0.2 fe80::1"),
        ]);
        check(&[("fe80::1 fd00::1", "fe80::1 fe80::1 fd00::1")]);
    }

    #[test]
    fn an_interface_that_is_set_up_late_gets_the_usual_layout() {
        check(&[("down 10.0.0.1", ":: 10.0.0.1"), ("fe80::1 10.0.0.1", "fe80::1 10.0.0.1")]);
        check(&[("down 10.0.0.1", ":: 10.0.0.1"), ("10.0.0.1", "10.0.0.1 10.0.0.1")]);
        check(&[("", ""), ("fe80::1", "fe80::1"), ("fe80::1 10.0.0.1", "fe80::1 10.0.0.1")]);
    }

    #[test]
    fn an_ipv4_gid_0_waits_for_its_address() {
        let (mut layout, [ipv6, ipv4]) =
            (Layout::default(), ["fe80::1", "10.0.0.1"].map(|ip| ip.parse().unwrap()));
        let mut update = |own| layout.update(&Present { ipv4_gid0: true, ..present(own, true) });
        assert_eq!(update(vec![ipv6]), [EMPTY, EMPTY, ipv6]);
        assert_eq!(update(vec![ipv6, ipv4]), [ipv4, ipv4, ipv6]);
    }

    #[test]
    fn no_address_moves_whatever_comes_and_goes() {
        let pool = ["fe80::1", "fe80::2", "10.0.0.1", "10.0.0.2", "10.0.0.3", "fd00::1", "fd00::2"];
        let mut pool = pool.map(|ip| ip.parse::<IpAddr>().unwrap());
        for seed in 0..200 {
            let (mut random, mut layout, mut before) =
                (fastrand::Rng::with_seed(seed), Layout::default(), Vec::new());
            for _ in 0..30 {
                random.shuffle(&mut pool);
                let own = &pool[..random.usize(..=pool.len())];
                let after = layout.update(&present(own.to_vec(), random.bool()));
                for (index, address) in before.iter().enumerate().filter(|(_, address)| own.contains(address))
                {
                    assert_eq!(after.get(index), Some(address), "seed {seed}");
                }
                assert!(own.iter().all(|address| after.contains(address)), "seed {seed}");
                assert!(after.iter().all(|gid| *gid == EMPTY || own.contains(gid)), "seed {seed}");
                assert!(after.len() <= RESERVED + pool.len(), "seed {seed}");
                before = after;
            }
        }
    }
}
