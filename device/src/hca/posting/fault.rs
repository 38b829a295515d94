//! The fault that strikes as a request is posted.

use super::Posting;
use rxe_core::Qpn;
use rxe_core::qp::Qp;

impl Posting<'_> {
    /// Has the send just posted fail, if `chooses` says so of its QP.
    #[cold]
    pub fn inject_failure(&mut self, chooses: impl FnOnce(Qpn) -> bool) {
        if chooses(self.qpn) {
            self.lane.with(self.qpn, Qp::fail_newest);
        }
    }
}
