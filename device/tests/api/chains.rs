//! Safe code may call any verb while a chain of sends is open, and inside `poll_with`.

use std::sync::mpsc;
use std::thread;

use urxe::verbs::{
    AddressVector, Cq, MemoryRegion, Operation, Pd, Psn, Qp, QpCapacity, QpChange, QpInit, QpState, QpType,
    SendWr,
};
use urxe::{Access, Buffer, Status};

use crate::{TIMEOUT, device, until};

struct Rig {
    pd: Pd,
    cq: Cq,
    region: MemoryRegion,
}

impl Rig {
    /// A QP that is connected to itself.
    fn qp(&self, max_send_wr: u32) -> Qp {
        let capacity = QpCapacity { max_send_wr, ..QpCapacity::default() };
        let qp = self.pd.create_qp(&QpInit::new(QpType::Rc, &self.cq, capacity)).unwrap();
        let (port, psn) = (self.pd.context().port().unwrap(), Psn::new(0));
        let rtr =
            QpChange::to(QpState::Rtr).address(AddressVector::new(port.gids[1], 1)).path_mtu(port.active_mtu);
        for change in [
            QpChange::to(QpState::Init).pkey_index(0).port(1).access(Access::REMOTE_WRITE),
            rtr.dest_qpn(qp.qpn()).rq_psn(psn).max_dest_rd_atomic(1).min_rnr_timer(1),
            QpChange::to(QpState::Rts).sq_psn(psn).timeout(18).retry_count(7).rnr_retry(7).max_rd_atomic(1),
        ] {
            qp.modify(&change).unwrap();
        }
        qp
    }

    fn write(&self, wr_id: u64) -> SendWr<'static> {
        SendWr::new(wr_id, Operation::Write(self.region.remote(0), None), &[])
    }

    fn register(&self) -> MemoryRegion {
        self.pd.register(&Buffer::new(8).unwrap(), Access::LOCAL_WRITE).unwrap()
    }

    fn completed(&self, count: usize) -> Vec<u64> {
        let mut done = Vec::new();
        until(|| self.cq.poll_with(count - done.len(), |it| done.push(it)).is_ok() && done.len() == count);
        assert!(done.iter().all(|it| it.status == Status::Success), "{done:?}");
        done.iter().map(|it| it.wr_id).collect()
    }
}

/// A deadlock fails the test instead of hanging it.
fn with_rig(test: fn(&Rig)) {
    let (done, outcome) = mpsc::channel();
    thread::spawn(move || {
        let context = device();
        let (pd, cq) = (context.create_pd().unwrap(), context.create_cq(1024, None, 0).unwrap());
        let region =
            pd.register(&Buffer::new(8).unwrap(), Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap();
        test(&Rig { pd, cq, region });
        done.send(())
    });
    outcome.recv_timeout(TIMEOUT).unwrap();
}

#[test]
fn chains_may_be_open_together_and_beside_other_verbs() {
    with_rig(|rig| {
        let (qp, other) = (rig.qp(8), rig.qp(8));
        let mut chains = [&qp, &qp, &other].map(|qp| qp.send_queue().unwrap());
        for (index, wr_id) in [(0, 1), (1, 3), (2, 5), (0, 2), (1, 4)] {
            chains[index].post(rig.write(wr_id)).unwrap();
        }
        drop((rig.register(), rig.qp(1)));
        qp.post_send(rig.write(0)).unwrap();
        assert_eq!(rig.completed(1), [0]);

        let [first, second, on_other] = chains;
        drop((first, second));
        assert_eq!(rig.completed(4), [1, 2, 3, 4]);
        drop(on_other);
        assert_eq!(rig.completed(1), [5]);
    });
}

#[test]
fn a_chain_keeps_the_slots_that_it_has_checked() {
    with_rig(|rig| {
        let qp = rig.qp(2);
        let mut chain = qp.send_queue().unwrap();
        for too_many in [2, u32::MAX] {
            assert_eq!(chain.check(&rig.write(1), too_many).unwrap_err().errno(), libc::ENOMEM);
        }
        chain.check(&rig.write(1), 1).unwrap();
        assert_eq!(qp.post_send(rig.write(9)).unwrap_err().errno(), libc::ENOMEM);
        assert_eq!(qp.send_queue().unwrap().post(rig.write(9)).unwrap_err().errno(), libc::ENOMEM);
        (0..2).for_each(|wr_id| chain.post(rig.write(wr_id)).unwrap());
        assert_eq!(chain.post(rig.write(9)).unwrap_err().errno(), libc::ENOMEM);
        drop(chain);
        assert_eq!(rig.completed(2), [0, 1]);
        qp.post_send(rig.write(2)).unwrap();
    });
}

#[test]
fn a_poll_may_post_poll_resize_and_drop_inside_its_closure() {
    with_rig(|rig| {
        let (qp, failed) = (rig.qp(1), rig.qp(1));
        failed.modify(&QpChange::to(QpState::Error)).unwrap();
        qp.post_send(rig.write(0)).unwrap();
        let mut count = 0;
        while count < 100 {
            let polled = rig.cq.poll_with(1, |completion| {
                assert_eq!(completion.wr_id, count);
                count += 1;
                // The flushed completion enters this same CQ before the post returns.
                failed.post_send(rig.write(0)).unwrap();
                assert_eq!(rig.cq.poll_with(1, |flushed| assert_eq!(flushed.status, Status::Flushed)), Ok(1));
                rig.cq.resize(8).unwrap();
                qp.post_send(rig.write(count)).unwrap();
                drop(rig.register());
            });
            polled.unwrap();
        }
    });
}
