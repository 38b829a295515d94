//! A map that does not keep its objects alive.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

/// Weak references to objects of type `T`, each with a value `N`. Dead entries are swept out as the map
/// grows.
pub struct WeakMap<K, T: ?Sized, N = ()> {
    entries: BTreeMap<K, (Weak<T>, N)>,
    sweep_at: usize,
}

impl<K, T: ?Sized, N> Default for WeakMap<K, T, N> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), sweep_at: 0 }
    }
}

impl<K: Ord + Copy, T: ?Sized, N: Default> WeakMap<K, T, N> {
    /// Returns the live object under `key`, or else inserts the one that `make` returns.
    pub fn get_or_insert(&mut self, key: K, make: impl FnOnce() -> Arc<T>) -> (Arc<T>, &mut N) {
        if self.entries.len() >= self.sweep_at {
            self.entries.retain(|_, (object, _)| object.strong_count() > 0);
            self.sweep_at = 2 * self.entries.len() + 8;
        }
        let object = self.entries.get(&key).and_then(|(object, _)| object.upgrade()).unwrap_or_else(|| {
            self.entries.remove(&key);
            make()
        });
        let (_, note) = self.entries.entry(key).or_insert_with(|| (Arc::downgrade(&object), N::default()));
        (object, note)
    }

    /// The living objects, in the order of their keys.
    pub fn iter(&self) -> impl Iterator<Item = (K, Arc<T>, &N)> {
        self.entries.iter().filter_map(|(key, (object, note))| Some((*key, object.upgrade()?, note)))
    }
}
