//! Storage for the parts of work requests that vary in length.

use crate::Result;
use crate::allocation::MakeRoom;

/// Slices that are freed in the order in which they were stored. It allocates only to grow.
pub(super) struct Fifo<T> {
    items: Vec<T>,
    /// How many items have ever been dropped from the front of `items`.
    base: u64,
}

/// Where a slice is in a [`Fifo`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: u64,
    len: u32,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), base: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    #[inline]
    pub fn make_room(&mut self, more: usize) -> Result<()> {
        self.items.make_room(more)
    }

    pub fn store(&mut self, slice: &[T]) -> Span {
        let start = self.base + self.items.len() as u64;
        match slice {
            [one] => self.items.push(*one),
            _ => self.items.extend_from_slice(slice),
        }
        Span { start, len: slice.len() as u32 }
    }

    pub fn get(&self, span: Span) -> &[T] {
        &self.items[(span.start - self.base) as usize..][..span.len as usize]
    }

    /// Frees `span` and all earlier slices. The rest is moved down only once it is at most half of the
    /// storage.
    pub fn free(&mut self, span: Span) {
        let dead = (span.start - self.base) as usize + span.len as usize;
        if 2 * dead >= self.items.len() {
            self.items.drain(..dead);
            self.base += dead as u64;
        }
    }
}
