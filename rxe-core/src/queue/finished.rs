//! A completion on its way to its CQ.

use std::sync::Arc;

use super::{Receipt, Srq};
use crate::Completion;

#[derive(Clone)]
pub(crate) enum WorkQueue {
    Send,
    /// The QP's own receive queue, or its SRQ.
    Receive,
    Xrc(Arc<Srq>),
}

impl WorkQueue {
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Send, Self::Send) | (Self::Receive, Self::Receive) => true,
            (Self::Xrc(srq), Self::Xrc(other)) => Arc::ptr_eq(srq, other),
            _ => false,
        }
    }
}

/// A work request that has ended with a completion.
pub(crate) struct Finished {
    pub completion: Completion,
    pub solicited: bool,
    pub queue: WorkQueue,
    /// Present only in strict mode, or under a checker.
    pub receipt: Option<Box<Receipt>>,
}
