//! The settings that all parts of a QP share.

use urxe_route::Subnet;

use crate::memory::{Accessor, PdId};
use crate::time::ib_timeout;
use crate::{Interval, QpAttr, QpType, Qpn, Route};

/// The smallest timeout exponent, 16.8 ms. A software peer can be off its CPU for longer than hardware would
/// ever wait.
const LEAST_TIMEOUT: u8 = 12;

/// The settings of a QP, which its pipelines only read.
pub(crate) struct QpContext {
    pub qpn: Qpn,
    pub kind: QpType,
    pub pd: PdId,
    pub attr: QpAttr,
    pub route: Route,
    /// The port's subnet at the last change of attributes, which gives received messages their source LID.
    pub subnet: Option<Subnet>,
    pub is_strict: bool,
}

impl QpContext {
    #[inline]
    pub fn accessor(&self) -> Accessor {
        Accessor { pd: self.pd, qpn: self.qpn }
    }

    /// Returns how long to wait for a packet's answer. A `timeout` attribute of zero means for ever.
    #[inline]
    pub fn timeout(&self) -> Interval {
        if self.attr.timeout == 0 {
            Interval::FOR_EVER
        } else {
            ib_timeout(self.attr.timeout.max(LEAST_TIMEOUT))
        }
    }
}
