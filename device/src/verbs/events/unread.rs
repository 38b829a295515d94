//! A queue from which one source's events can be withdrawn without a search.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

pub(super) struct Unread<S, T> {
    /// Withdrawn events stay here until they reach the front, or outnumber the others.
    queue: VecDeque<(S, T)>,
    /// How many events each source has in the queue. One that has been withdrawn has no entry.
    counts: HashMap<S, usize>,
    len: usize,
}

impl<S, T> Default for Unread<S, T> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), counts: HashMap::new(), len: 0 }
    }
}

impl<S: Copy + Eq + Hash, T> Unread<S, T> {
    pub fn push(&mut self, source: S, event: T) {
        self.queue.push_back((source, event));
        *self.counts.entry(source).or_default() += 1;
        self.len += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn pop(&mut self) -> Option<T> {
        loop {
            let (source, event) = self.queue.pop_front()?;
            if let Entry::Occupied(mut count) = self.counts.entry(source) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
                self.len -= 1;
                return Some(event);
            }
        }
    }

    /// Removes the events of a source that will raise no more, and counts them.
    pub fn withdraw(&mut self, source: &S) -> usize {
        let count = self.counts.remove(source).unwrap_or(0);
        self.len -= count;
        if self.queue.len() > 2 * self.len {
            self.queue.retain(|(source, _)| self.counts.contains_key(source));
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::Hasher;

    use super::*;

    thread_local!(static LOOKS: Cell<usize> = const { Cell::new(0) });

    /// A source that counts how often it is compared or hashed.
    #[derive(Clone, Copy, Eq)]
    struct Counted(usize);

    impl PartialEq for Counted {
        fn eq(&self, other: &Self) -> bool {
            LOOKS.set(LOOKS.get() + 1);
            self.0 == other.0
        }
    }

    impl Hash for Counted {
        fn hash<H: Hasher>(&self, state: &mut H) {
            LOOKS.set(LOOKS.get() + 1);
            self.0.hash(state);
        }
    }

    #[test]
    fn withdrawing_every_source_takes_a_few_looks_at_each_and_leaves_nothing() {
        const SOURCES: usize = 20_000;
        let mut unread = Unread::default();
        (0..SOURCES).for_each(|source| unread.push(Counted(source), ()));
        LOOKS.set(0);
        (0..SOURCES).rev().for_each(|source| assert_eq!(unread.withdraw(&Counted(source)), 1));
        assert!((SOURCES..10 * SOURCES).contains(&LOOKS.get()), "{} looks", LOOKS.get());
        assert!(unread.queue.is_empty() && unread.counts.is_empty());
    }

    #[test]
    fn the_other_events_keep_their_order() {
        let mut unread = Unread::default();
        (0..12).for_each(|event| unread.push(event % 4, event));
        assert_eq!((unread.pop(), unread.withdraw(&0), unread.withdraw(&0)), (Some(0), 2, 0));
        assert_eq!([(); 4].map(|()| unread.pop()), [1, 2, 3, 5].map(Some));
        assert_eq!([unread.withdraw(&2), unread.withdraw(&1)], [2, 1]);
        assert_eq!([(); 3].map(|()| unread.pop()), [Some(7), Some(11), None]);
    }
}
