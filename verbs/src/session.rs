//! A lock that one C call takes and another releases, as `ibv_wr_start` and `ibv_wr_complete` do.

use std::cell::UnsafeCell;

/// A session must not move once it has been used. Published objects never move.
pub struct Session<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    state: UnsafeCell<T>,
}

// SAFETY: the state is reached only under the mutex.
unsafe impl<T: Send> Sync for Session<T> {}

impl<T: Default> Default for Session<T> {
    fn default() -> Self {
        Self { mutex: libc::PTHREAD_MUTEX_INITIALIZER.into(), state: UnsafeCell::default() }
    }
}

impl<T> Session<T> {
    pub fn begin(&self) {
        // SAFETY: the mutex is initialised and stays in place.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
    }

    /// # Safety
    /// This thread must have begun the session, and `work` must not reach it again.
    #[inline]
    pub unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise makes this the only reference.
        work(unsafe { &mut *self.state.get() })
    }

    /// # Safety
    /// This thread must have begun the session.
    pub unsafe fn end(&self) {
        // SAFETY: the caller's promise.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }
}
