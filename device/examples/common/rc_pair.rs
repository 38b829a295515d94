// The set-up that the examples in the documentation of `urxe::verbs` include. Its first example explains the steps.

use urxe::verbs::*;

pub const REMOTE_ACCESS: Access =
    Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

pub fn open() -> urxe::Result<Context> {
    let mut config = urxe::Config::default();
    config.udp_port = 0;
    Context::open(&config)
}

pub fn connected_pair(pd: &Pd, cq: &Cq) -> urxe::Result<(Qp, Qp)> {
    let capacity =
        QpCapacity { max_send_wr: 4, max_recv_wr: 4, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
    let init = QpInit::new(QpType::Rc, cq, capacity);
    let (a, b) = (pd.create_qp(&init)?, pd.create_qp(&init)?);
    let address = AddressVector::new(pd.context().port()?.gids[1], 1);
    for (qp, peer) in [(&a, &b), (&b, &a)] {
        qp.modify(&QpChange::to(QpState::Init).pkey_index(0).port(1).access(REMOTE_ACCESS))?;
        let path = QpChange::to(QpState::Rtr).address(address).path_mtu(Mtu::Mtu1024).dest_qpn(peer.qpn());
        qp.modify(&path.rq_psn(Psn::new(0)).max_dest_rd_atomic(1).min_rnr_timer(12))?;
        let retries = QpChange::to(QpState::Rts).timeout(18).retry_count(7).rnr_retry(7);
        qp.modify(&retries.sq_psn(Psn::new(0)).max_rd_atomic(1))?;
    }
    Ok((a, b))
}
