//! The queue pair state machine: which changes are allowed, and what they do to the attributes.

use super::{QpChange, QpContext, QpState, QpType};
use crate::qp_attr::Mask;
use crate::strict::Misuse;
use crate::{Error, Limits, PortView, Result, Route, ensure};

/// Returns the attributes that a transition requires and those that it also allows, or `None` if it is
/// invalid.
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

/// Validates the whole change, and then sets every attribute except the state.
pub(super) fn apply(
    change: &QpChange,
    port: PortView<'_>,
    limits: &Limits,
    qp: &mut QpContext,
) -> Result<()> {
    qp.route = check(change, port, limits, qp)?.unwrap_or(qp.route);
    qp.subnet = port.subnet;
    let (from, to, attr) = (qp.attr.state, change.state.unwrap_or(qp.attr.state), &mut qp.attr);
    change.apply(attr);
    // Clamp these instead of failing: kernel rxe accepts any value, so some programs pass too much.
    for (name, value, most) in [
        ("retry_cnt", &mut attr.retry_count, 7),
        ("rnr_retry", &mut attr.rnr_retry, 7),
        ("min_rnr_timer", &mut attr.min_rnr_timer, 31),
    ] {
        if *value > most {
            Misuse::ClampedAttribute.report_or_warn(
                qp.is_strict,
                format_args!("{name} of QP {} is {value}, and the most is {most}: using {most}", qp.qpn),
            );
            *value = most;
        }
    }
    if qp.kind == QpType::Ud {
        attr.path_mtu = port.mtu;
    }
    match (from, to) {
        (QpState::Rts, QpState::Sqd) => {
            (attr.draining, attr.notify_drained) = (true, change.notify_drained == Some(true))
        }
        (QpState::Sqd, QpState::Rts) => attr.draining = false,
        _ => {}
    }
    tracing::debug!("QP {} goes from {from:?} to {to:?}", qp.qpn);
    Ok(())
}

/// Validates a change, and returns the route that it sets, if any.
fn check(change: &QpChange, port: PortView<'_>, limits: &Limits, qp: &QpContext) -> Result<Option<Route>> {
    let (qpn, from) = (qp.qpn, qp.attr.state);
    let to = change.state.unwrap_or(from);
    let (needed, allowed) = rule(qp.kind, from, to)
        .ok_or_else(|| Error::new(libc::EINVAL, format!("QP {qpn} cannot go from {from:?} to {to:?}")))?;
    let (missing, extra) = (needed - change.mask(), change.mask() - needed - allowed);
    ensure!(missing.is_empty(), EINVAL, "QP {qpn} needs {} to go from {from:?} to {to:?}", names(missing));
    ensure!(extra.is_empty(), EINVAL, "QP {qpn} takes no {} from {from:?} to {to:?}", names(extra));
    let believed = change.current_state.unwrap_or(from);
    ensure!(believed == from, EINVAL, "QP {qpn} is in {from:?}, not {believed:?}");
    ensure!(change.port.is_none_or(|port| port == 1), EINVAL, "the device has only port 1");
    ensure!(change.pkey_index.is_none_or(|index| index == 0), EINVAL, "the device has only P_Key index 0");
    for (name, value, most) in [
        ("timeout", change.timeout, 31),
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
    change.address.map(|address| address.resolve(port)).transpose()
}
