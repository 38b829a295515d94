//! Finds the regions that overlap a range of pages. Its tree is intrusive, so no operation allocates.

#![allow(unsafe_code, reason = "`intrusive_adapter` expands to some")]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

pub(super) use intrusive_collections::RBTreeAtomicLink as Link;
use intrusive_collections::{Bound, KeyAdapter, RBTree, intrusive_adapter};

pub(super) struct Region {
    pub link: Link,
    /// Later regions have higher numbers.
    pub number: u64,
    pub first_page: usize,
    /// The state of each page.
    pub pages: Box<[AtomicU8]>,
}

/// A region's size class, first page and number. The class is the logarithm of the length. So a search of one class
/// needs to look back only as far as its longest region could reach.
type Key = (u32, usize, u64);

fn key(region: &Region) -> Key {
    (region.pages.len().ilog2(), region.first_page, region.number)
}

intrusive_adapter!(ByKey = Arc<Region>: Region { link => Link });

impl KeyAdapter<'_> for ByKey {
    type Key = Key;

    fn get_key(&self, region: &Region) -> Key {
        key(region)
    }
}

#[derive(Default)]
pub(super) struct Index(RBTree<ByKey>);

impl Index {
    pub fn insert(&mut self, region: Arc<Region>) {
        self.0.insert(region);
    }

    pub fn remove(&mut self, region: &Region) {
        self.0.find_mut(&key(region)).remove();
    }

    pub fn overlapping(&self, pages: Range<usize>) -> impl Iterator<Item = &Region> {
        let Range { start, end } = pages;
        let class_from =
            |class| self.0.lower_bound(Bound::Included(&(class, 0, 0))).get().map(|it| key(it).0);
        std::iter::successors(class_from(0), move |class| class_from(class + 1))
            .flat_map(move |class| {
                let first = (class, start.saturating_sub(2 << class), 0);
                self.0.range(Bound::Included(&first), Bound::Excluded(&(class, end, 0)))
            })
            .filter(move |region| region.first_page + region.pages.len() > start)
    }
}

#[test]
fn a_search_finds_what_a_scan_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut draw = || {
        let (start, scale) = (rng.usize(..5000), rng.u32(1..12));
        start..start + rng.usize(1..1 << scale)
    };
    let (mut index, ranges) = (Index::default(), Vec::from_iter((0..200).map(|_| draw())));
    for (number, range) in (0..).zip(&ranges) {
        let pages = range.clone().map(|_| Default::default()).collect();
        let region = Arc::new(Region { link: Link::default(), number, first_page: range.start, pages });
        index.insert(region.clone());
        if number >= 100 {
            index.remove(&region);
        }
    }
    for wanted in (0..500).map(|_| draw()) {
        let scanned = (0..100).zip(&ranges).filter(|(_, it)| it.start < wanted.end && wanted.start < it.end);
        let mut found = Vec::from_iter(index.overlapping(wanted.clone()).map(|region| region.number));
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter(scanned.map(|(number, _)| number)));
    }
}
