//! A descriptor's registrations with tokio.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime;

use crate::Result;
use urxe_runtime::os::os_error;

pub(super) struct Channel<T>(T);

impl<T: AsFd> AsRawFd for Channel<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// One registration for each waiting runtime, since an epoll instance accepts a descriptor only once. This
/// lets a channel be used from any runtime.
pub(super) struct Reactors<T: AsFd>(Vec<(runtime::Id, Arc<AsyncFd<Channel<T>>>)>);

impl<T: AsFd> Default for Reactors<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: AsFd + Clone> Reactors<T> {
    /// Returns the registration of `channel` with the current runtime, creating it if needed.
    pub fn register(&mut self, channel: &T) -> Result<Arc<AsyncFd<Channel<T>>>> {
        let current = runtime::Handle::current().id();
        self.0.retain(|(runtime, registration)| *runtime == current || Arc::strong_count(registration) > 1);
        if let Some((_, registration)) = self.0.iter().find(|(runtime, _)| *runtime == current) {
            return Ok(registration.clone());
        }
        // SAFETY: a clone of one of our channels keeps its descriptor open and the same.
        let registration =
            unsafe { AsyncFd::register_with_interest(Channel(channel.clone()), Interest::READABLE) };
        let registration = Arc::new(registration.map_err(|error| os_error("register with tokio", error))?);
        self.0.push((current, registration.clone()));
        Ok(registration)
    }
}
