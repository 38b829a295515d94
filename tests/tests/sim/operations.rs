//! What each operation does when all goes well.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rxe_core::{Atomic, CompletionKind, Fault, Flush, Lkey, Memory, Payload, Sge};

use crate::network::Faults;
use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;

#[test]
fn every_length_round_the_mtu_arrives_whole() {
    for mtu in (1..=5).filter_map(Mtu::from_code) {
        let (_, a, b) = pair(Setup { mtu, ..RC });
        for len in [0, 1, 2, 3, mtu.bytes() - 1, mtu.bytes(), mtu.bytes() + 1, 3 * mtu.bytes()] {
            let data = noise(len.into(), len as usize);
            a.memory.write(0, &data);
            b.receive(1);
            assert_eq!([SEND, b.write_at(20_000)].map(|operation| a.perform(operation, len)), [Success; 2]);
            a.memory.write(0, &vec![0; data.len()]);
            assert_eq!(
                (a.perform(b.read_at(20_000), len), b.wait(&b.recv_cq, 1)[0].byte_len),
                (Success, len)
            );
            assert!(a.memory.read(0, data.len()) == data && b.memory.read(0, data.len()) == data);
        }
    }
}

#[test]
fn a_write_with_immediate_data_takes_a_receive_and_leaves_its_buffer_alone() {
    let (_, a, b) = pair(RC);
    b.receive(1);
    a.memory.write(0, &[1; 3000]);
    a.post(1, Operation::Write(b.memory.remote(8), Some(7)), 3000);
    let Completion { kind, extra, byte_len, qpn, .. } = b.wait(&b.recv_cq, 1)[0];
    assert_eq!(
        (kind, extra, byte_len, qpn),
        (CompletionKind::ReceiveWrite, Extra::Immediate(7), 3000, b.qp.qpn())
    );
    assert_eq!(b.memory.read(7, 2), [0, 1]);
}

#[test]
fn inline_data_is_sent_again_from_its_copy() {
    let (net, a, b) = pair(RC);
    net.lose(1, |_| true);
    a.qp.post_send(SendWr { payload: Payload::Inline(&noise(1, 300)), ..SendWr::new(1, b.write_at(0), &[]) })
        .unwrap();
    assert_eq!((a.sent(1), b.memory.read(0, 300)), (vec![(1, Success)], noise(1, 300)));
}

#[test]
fn an_empty_access_needs_no_key() {
    let (_, a, _b) = pair(RC);
    let nowhere = rxe_core::RemoteAddress::default();
    assert_eq!(
        [Operation::Write(nowhere, None), Operation::Read(nowhere)].map(|it| a.perform(it, 0)),
        [Success; 2]
    );
}

#[test]
fn a_completion_bears_the_time_at_which_it_ended() {
    let (net, a, b) = pair(RC);
    net.settle();
    a.post(1, b.write_at(0), 8);
    assert_eq!(a.wait(&a.send_cq, 1)[0].timestamp, net.now().as_nanos());
}

/// Two GiB of pretend memory in which each word is its own offset. Counts what is written, and refuses wrong
/// bytes.
#[derive(Default)]
struct Ruler {
    written: AtomicU64,
    persisted: AtomicU64,
}

impl Memory for Ruler {
    fn size(&self) -> u64 {
        1 << 31
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        // The first word of each piece is enough to tell where it came from.
        into[..8].copy_from_slice(&offset.to_ne_bytes());
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        assert_eq!(
            (self.written.fetch_add(from.len() as u64, Relaxed), &from[..8]),
            (offset, &offset.to_ne_bytes()[..])
        );
        Ok(())
    }

    fn update(&self, _: u64, _: &dyn Fn(u64) -> u64) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn persist(&self, _: u64, length: u64) -> Result<(), Fault> {
        self.persisted.fetch_add(length, Relaxed);
        Ok(())
    }
}

#[test]
fn a_message_of_two_gib_is_sent_and_read() {
    let (_, a, b) = pair(Setup { mtu: Mtu::Mtu4096, ..RC });
    let rulers = [(); 2].map(|()| Arc::new(Ruler::default()));
    let [ours, theirs] =
        [(&a, 0), (&b, 1)].map(|(end, at)| end.host.expose(PD, rulers[at].clone(), ALL_RIGHTS));
    let [from, into] =
        [ours, theirs].map(|place| [Sge { addr: IOVA, length: 1 << 31, lkey: Lkey(place.rkey.0) }]);
    b.qp.post_recv(RecvWr { wr_id: 1, sges: &into }).unwrap();
    a.qp.post_send(SendWr::new(1, SEND, &from)).unwrap();
    a.qp.post_send(SendWr::new(2, Operation::Read(theirs), &from)).unwrap();
    assert_eq!((a.sent(2), b.wait(&b.recv_cq, 1)[0].byte_len), (all(1..3, Success), 1 << 31));
    assert_eq!(rulers.map(|ruler| ruler.written.load(Relaxed)), [1 << 31; 2]);
}

#[test]
fn atomics_give_the_old_value_and_are_executed_once_whatever_the_link_does() {
    let (net, a, b) = pair(RC);
    net.set_faults(Faults { loss: 0.2, duplication: 0.3, reordering: 0.3, ..Faults::default() });
    let atomic = |atomic| {
        assert_eq!(a.perform(Operation::Atomic(b.memory.remote(8), atomic), 8), Success);
        u64::from_ne_bytes(a.memory.read(0, 8).try_into().unwrap())
    };
    (0..100).for_each(|count| assert_eq!(atomic(Atomic::FetchAdd(1)), count));
    assert_eq!([99, 100, 100].map(|compare| atomic(Atomic::CompareSwap { compare, swap: 7 })), [100, 100, 7]);
}

#[test]
fn no_more_reads_are_in_flight_than_max_rd_atomic() {
    let (net, a, b) = pair(Setup { rd_atomic: 2, ..RC });
    (0..5).for_each(|wr_id| a.post(wr_id, b.read_at(0), 8));
    assert_eq!(a.packets().len(), 2);
    net.settle();
    assert_eq!(drain(&a.send_cq), all(0..5, Success));
}

#[test]
fn an_atomic_write_lands_once() {
    let (net, a, b) = pair(RC);
    net.lose(1, |header| header.body.is_response());
    a.post(1, Operation::AtomicWrite(b.memory.remote(8), [1; 8]), 0);
    net.until(|| b.memory.read(8, 8) == [1; 8]);
    b.memory.write(8, &[2; 8]);
    assert_eq!((a.sent(1), b.memory.read(8, 8)), (vec![(1, Success)], vec![2; 8]));
}

#[test]
fn a_flush_persists_its_range_or_region_and_needs_the_right() {
    let (_, a, b) = pair(RC);
    let ruler = Arc::new(Ruler::default());
    let flush = |access, flush| {
        let remote = b.host.expose(PD, ruler.clone(), access);
        (a.perform(Operation::Flush(remote, flush), 0), ruler.persisted.swap(0, Relaxed))
    };
    let persistent = Flush { length: 100, persistent: true, ..Flush::default() };
    assert_eq!(
        flush(Access::FLUSH_GLOBAL, Flush { length: 100, global: true, ..Flush::default() }),
        (Success, 0)
    );
    assert_eq!(flush(Access::FLUSH_PERSISTENT, persistent), (Success, 100));
    assert_eq!(
        flush(Access::FLUSH_PERSISTENT, Flush { whole_region: true, ..persistent }),
        (Success, 1 << 31)
    );
    assert_eq!(flush(Access::FLUSH_GLOBAL, persistent), (RemoteAccessError, 0));
}
