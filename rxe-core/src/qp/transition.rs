//! The queue pair state machine: which changes are allowed, and what they do.

use std::net::IpAddr;

use super::attr::Mask;
use super::{Cx, Qp, QpAttr, QpChange, QpState, QpType, Requester, Responder};
use crate::{Error, Limits, Mtu, Result, Route, ensure};

/// What a change of attributes needs to know of the port.
#[derive(Clone, Copy, Debug)]
pub struct PortView<'a> {
    pub gids: &'a [IpAddr],
    pub mtu: Mtu,
}

/// The attributes that a transition needs and those that it also allows, if it is valid at all.
fn rule(kind: QpType, from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    let when = |condition: bool, mask: Mask| if condition { mask } else { Mask::empty() };
    let (none, connected, reliable) = (Mask::empty(), kind != QpType::Ud, kind.is_reliable());
    let keys = if connected { Mask::ACCESS_FLAGS } else { Mask::QKEY };
    let responder = when(reliable, Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
    let requester = when(reliable, Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC);
    let timeout = when(reliable, Mask::TIMEOUT);
    let peer = when(connected, Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN);
    let running = Mask::CUR_STATE | keys | when(reliable, Mask::MIN_RNR_TIMER);
    // Each end of an XRC connection ignores the attributes of the half that it lacks.
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (Mask::PKEY_INDEX | Mask::PORT | keys, none),
        (Init, Init) => (none, Mask::PKEY_INDEX | Mask::PORT | keys),
        (Init, Rtr) => (peer | when(kind != QpType::XrcSend, responder), Mask::PKEY_INDEX | keys | responder),
        (Rtr, Rts) => {
            (Mask::SQ_PSN | timeout | when(kind != QpType::XrcRecv, requester), running | requester)
        }
        (Rts | Sqd | Sqe, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => {
            let path = Mask::PKEY_INDEX | when(connected, Mask::AV) | when(reliable, Mask::PORT);
            (none, path | keys | timeout | requester | responder)
        }
        _ => return None,
    })
}

fn names(mask: Mask) -> String {
    mask.iter_names().map(|(name, _)| format!("IBV_QP_{name}")).collect::<Vec<_>>().join(", ")
}

impl Qp {
    /// Checks a change whole, and gives the route that it sets, if any.
    pub fn check(&self, change: &QpChange, port: PortView<'_>, limits: &Limits) -> Result<Option<Route>> {
        let (qpn, from) = (self.qpn, self.attr.state);
        let to = change.state.unwrap_or(from);
        let (needed, allowed) = rule(self.kind, from, to)
            .ok_or_else(|| Error::new(libc::EINVAL, format!("QP {qpn} cannot go from {from:?} to {to:?}")))?;
        let (missing, extra) = (needed - change.mask(), change.mask() - needed - allowed);
        ensure!(
            missing.is_empty(),
            EINVAL,
            "QP {qpn} needs {} to go from {from:?} to {to:?}",
            names(missing)
        );
        ensure!(extra.is_empty(), EINVAL, "QP {qpn} takes no {} from {from:?} to {to:?}", names(extra));
        let believed = change.current_state.unwrap_or(from);
        ensure!(believed == from, EINVAL, "QP {qpn} is in {from:?}, not {believed:?}");
        ensure!(change.port.is_none_or(|port| port == 1), EINVAL, "the device has only port 1");
        ensure!(
            change.pkey_index.is_none_or(|index| index == 0),
            EINVAL,
            "the device has only P_Key index 0"
        );
        for (name, value, most) in [
            ("timeout", change.timeout, 31),
            ("min_rnr_timer", change.min_rnr_timer, 31),
            ("retry_cnt", change.retry_count, 7),
            ("rnr_retry", change.rnr_retry, 7),
            ("max_rd_atomic", change.max_rd_atomic, limits.rd_atomic),
            ("max_dest_rd_atomic", change.max_dest_rd_atomic, limits.rd_atomic),
        ] {
            let value = value.unwrap_or(0);
            ensure!(value <= most, EINVAL, "{name} of QP {qpn} is {value}, and the most is {most}");
        }
        if let Some(mtu) = change.path_mtu.filter(|&mtu| mtu > port.mtu) {
            let (asked, most) = (mtu.bytes(), port.mtu.bytes());
            let reason =
                format!("path MTU {asked} does not fit the link; use {most}, or raise the interface's MTU");
            tracing::warn!("{reason}");
            return Err(Error::new(libc::EINVAL, reason));
        }
        change.address.map(|address| address.resolve(port.gids)).transpose()
    }

    /// Carries out a change that [`Self::check`] has passed.
    pub fn modify(&mut self, change: &QpChange, route: Option<Route>, port: PortView<'_>, cx: &mut Cx<'_>) {
        let (from, to) = (self.attr.state, change.state.unwrap_or(self.attr.state));
        change.apply(&mut self.attr);
        self.route = route.unwrap_or(self.route);
        if self.kind == QpType::Ud {
            self.attr.path_mtu = port.mtu;
        }
        tracing::debug!("QP {} goes from {from:?} to {to:?}", self.qpn);
        match (from, to) {
            (_, QpState::Error) => return self.fail(cx),
            (_, QpState::Reset) => {
                self.stop_responding(cx);
                (self.requester, self.attr.draining) = (Requester::default(), false);
            }
            (QpState::Init, QpState::Rtr) => {
                self.responder = Responder::new(self.attr.rq_psn);
                cx.out.counters.discarded_wrs += self.forget_failures();
            }
            (QpState::Rtr, QpState::Rts) => self.requester = Requester::new(self.attr.sq_psn.get().into()),
            (QpState::Rts, QpState::Sqd) => {
                (self.attr.draining, self.attr.notify_drained) = (true, change.notify_drained == Some(true));
            }
            (QpState::Sqd, QpState::Rts) => self.attr.draining = false,
            _ => {}
        }
        self.attr.state = to;
        self.requester.refill_retries(&self.attr);
        self.retire(cx);
    }

    /// Cards clear a QP's completions on reset, so programs take any failure that they poll on a
    /// new connection to be that connection's. Those left unpolled until now are discarded, and counted.
    fn forget_failures(&mut self) -> u64 {
        let cqs = if std::mem::take(&mut self.has_failed) { self.cqs() } else { Vec::new() };
        cqs.iter().map(|cq| cq.discard_failures(self.qpn) as u64).sum()
    }

    /// Empties a QP that has gone to reset and whose outcomes are published. Counts the work discarded.
    pub fn clear(&mut self) -> u64 {
        self.ledger.cancel_last_wqe();
        let mut discarded = self.cqs().iter().map(|cq| cq.withdraw(&self.ledger) as u64).sum();
        while self.sq.pop().is_some() {
            self.sq.slots.free(1);
            discarded += 1;
        }
        while let Some((_, srq)) = self.take_unfinished_receive() {
            self.receive_slots(srq.as_ref()).inspect(|slots| slots.free(1));
            discarded += 1;
        }
        (self.requester, self.responder, self.route) = Default::default();
        self.attr = QpAttr::new(self.attr.capacity);
        discarded
    }
}
