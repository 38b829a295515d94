//! State that belongs to the whole device, and that each lane only borrows: the key table, SRQs, XRC
//! domains and peers. How lanes take turns at it is the caller's business.

/// Lends a `T` for the length of one call.
pub trait Shared<T>: Send + Sync {
    fn lend(&self, borrower: &mut dyn FnMut(&T));

    fn lend_mut(&self, borrower: &mut dyn FnMut(&mut T));
}

/// The caller's way to share a new `T`.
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
