//! State that belongs to the whole device, and that each lane only borrows: the key table, SRQs, XRC domains
//! and peers. The caller supplies the locking.

/// Lends a `T` for the length of one call.
pub trait Shared<T>: Send + Sync {
    fn lend(&self, borrower: &mut dyn FnMut(&T));

    fn lend_mut(&self, borrower: &mut dyn FnMut(&mut T));
}

/// The caller's constructor that puts a new `T` behind its kind of lock.
pub type Share<T> = fn(T) -> Box<dyn Shared<T>>;

impl<T> dyn Shared<T> {
    #[inline]
    pub(crate) fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        let (mut look, mut result) = (Some(look), None);
        self.lend(&mut |state| result = look.take().map(|look| look(state)));
        result.expect("`lend` calls its borrower once")
    }

    #[inline]
    pub(crate) fn write<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let (mut change, mut result) = (Some(change), None);
        self.lend_mut(&mut |state| result = change.take().map(|change| change(state)));
        result.expect("`lend_mut` calls its borrower once")
    }
}
