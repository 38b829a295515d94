//! Failing on demand.

use super::{Cx, Qp};
use crate::Status;

impl Qp {
    /// The newest request fails once those before it have completed, and takes the QP with it.
    pub fn fail_newest(&mut self, cx: &mut Cx<'_>) {
        if let (Some(newest), crate::QpState::Rts | crate::QpState::Sqd) =
            (self.sq.wqes.len().checked_sub(1), self.attr.state)
        {
            self.doom(newest, Status::LocalQpOperationError, &"the fault fail-qp was injected");
            self.retire(cx);
        }
    }
}
