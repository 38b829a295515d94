//! A queue pair.

use std::sync::{Arc, Weak};

use urxe::verbs::{self, QpType};

use crate::batch::Batch;
use crate::context::Context;
use crate::cq::Cq;
use crate::domains::{Pd, Xrcd};
use crate::handle::{Object, Owner, Public};
use crate::session::Session;
use crate::srq::Srq;
use crate::sys::*;
use crate::unacknowledged::Unacknowledged;

#[repr(C)]
pub struct Qp {
    pub public: Public<ibv_qp_ex>,
    /// An `Arc` only because `ibv_open_qp` returns further handles to the same QP.
    pub qp: Arc<verbs::Qp>,
    pub kind: QpType,
    pub signal_all: bool,
    /// Present if the program asked for the `ibv_wr_*` calls.
    pub batch: Option<Session<Batch>>,
    pub events: Unacknowledged,
    pub uses: Uses,
    pub context: Arc<Context>,
}

#[derive(Default)]
pub struct Uses {
    pub pd: Option<Arc<Pd>>,
    pub send_cq: Option<Arc<Cq>>,
    pub recv_cq: Option<Arc<Cq>>,
    pub srq: Option<Arc<Srq>>,
    pub xrcd: Option<Arc<Xrcd>>,
    /// For a handle from `ibv_open_qp`: the original handle. Its address is the tag of the QP's events, so it
    /// must not be reused for another object.
    pub creator: Option<Weak<Qp>>,
}

impl Object for Qp {
    fn key(&self) -> Option<u64> {
        self.uses.xrcd.as_ref().map(|_| self.qp.qpn().get().into())
    }

    fn owner(&self) -> &Owner {
        &self.context
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        Some(&self.events)
    }
}
