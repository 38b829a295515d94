//! Protection domains.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::PdId;

use super::Context;
use crate::Result;
use urxe_runtime::driver::Ticket;

/// A protection domain: its QPs can reach its memory and no other.
#[derive(Clone)]
pub struct Pd(Arc<Inner>);

struct Inner {
    id: Arc<PdId>,
    context: Context,
    _ticket: Ticket,
}

impl Context {
    /// Makes a protection domain.
    pub fn create_pd(&self) -> Result<Pd> {
        self.new_pd(self.present()?.quotas.pds.take(1)?)
    }

    /// Makes the PD that librdmacm's ids share by default, which is not reported as a leak at exit.
    #[doc(hidden)]
    pub fn create_default_pd(&self) -> Result<Pd> {
        self.new_pd(self.present()?.quotas.default_pds.take(1)?)
    }

    fn new_pd(&self, ticket: Ticket) -> Result<Pd> {
        // Id 0 is reserved for objects without a PD.
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = Arc::new(PdId(NEXT.fetch_add(1, Relaxed)));
        self.engine()?.census.pds.add(&id);
        Ok(Pd(Arc::new(Inner { id, context: self.clone(), _ticket: ticket })))
    }
}

impl Pd {
    /// Returns the context that the PD was made in.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    pub(super) fn id(&self) -> PdId {
        *self.0.id
    }
}
