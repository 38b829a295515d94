//! Keys, bounds and rights; windows and fast registration.

use std::sync::Arc;
use std::time::Duration;

use rxe_core::wire::Body;
use rxe_core::{Atomic, Bind, Lkey, Mapping, PdId, RemoteAddress, Rkey, Sge, WindowType};

use crate::memory::Bytes;
use crate::network::Bottleneck;
use crate::rig::{IOVA, PD};
use crate::shared::fixture::*;

/// Write, read, atomic.
const OPERATIONS: [fn(RemoteAddress) -> Operation; 3] =
    [|at| Operation::Write(at, None), Operation::Read, |at| Operation::Atomic(at, Atomic::FetchAdd(1))];
const RIGHTS: [Access; 3] = [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC];

/// Returns the status of an eight-byte operation at `at`, on a new connection from host 0.
fn try_on(net: &Net, operation: usize, at: RemoteAddress) -> Status {
    let (a, _b) = pair_on(net, RC);
    a.perform(OPERATIONS[operation](at), 8)
}

#[test]
fn each_remote_access_needs_its_own_right_of_the_region_and_of_the_qp() {
    let net = Net::new();
    for (operation, right) in RIGHTS.into_iter().enumerate() {
        let [with, without] =
            [right | Access::LOCAL_WRITE, ALL_RIGHTS - right].map(|it| net.host(1).region(8, it));
        assert_eq!(
            [with, without].map(|it| try_on(&net, operation, it.remote(0))),
            [Success, RemoteAccessError]
        );
        let (a, b) = pair_on(&net, Setup { access: ALL_RIGHTS - right, ..RC });
        assert_eq!(a.perform(OPERATIONS[operation](b.memory.remote(0)), 8), RemoteInvalidRequest);
    }
}

#[test]
fn a_wrong_key_domain_or_address_is_refused() {
    let net = Net::new();
    let region = net.host(1).region(64, ALL_RIGHTS);
    let foreign = net.host(1).expose(PdId(2), Bytes::new(vec![0; 64]), ALL_RIGHTS);
    let RemoteAddress { addr, rkey } = region.remote(0);
    let wrong = [
        (addr, rkey.next()),
        (addr, Rkey(0)),
        (addr, foreign.rkey),
        (addr - 8, rkey),
        (addr + 64, rkey),
        (!7, rkey),
    ];
    for operation in 0..3 {
        assert_eq!(try_on(&net, operation, region.remote(56)), Success);
        for (addr, rkey) in wrong {
            assert_eq!(
                try_on(&net, operation, RemoteAddress { addr, rkey }),
                RemoteAccessError,
                "{addr:#x} {rkey:?}"
            );
        }
    }
}

#[test]
fn a_write_that_ends_past_its_region_moves_no_byte() {
    let (_, a, b) = pair(RC);
    a.memory.write(0, &[1; 5000]);
    assert_eq!(a.perform(b.write_at((1 << 16) - 4999), 5000), RemoteAccessError);
    assert_eq!(b.memory.read(0, 1 << 16), [0; 1 << 16]);
}

#[test]
fn a_read_needs_the_right_to_write_locally() {
    let (_, a, b) = pair(RC);
    let read_only = a.host.region(8, Access::empty());
    a.qp.post_send(SendWr::new(1, b.write_at(0), &[read_only.sge(0, 8)])).unwrap();
    a.qp.post_send(SendWr::new(2, b.read_at(0), &[read_only.sge(0, 8)])).unwrap();
    assert_eq!(a.sent(2), [(1, Success), (2, LocalProtectionError)]);
}

#[test]
fn memory_is_not_touched_after_its_deregistration_in_mid_transfer() {
    let cases = [
        (0, false, LocalProtectionError),
        (1, false, LocalProtectionError),
        (0, true, RemoteAccessError),
        (1, true, RemoteAccessError),
    ];
    for (operation, is_remote, status) in cases {
        let (net, a, b) = pair(RC);
        net.set_bottleneck(Bottleneck::SLOW);
        let [ours, theirs] = [&a, &b].map(|end| end.host.region(8 << 20, ALL_RIGHTS));
        a.qp.post_send(SendWr::new(1, OPERATIONS[operation](theirs.remote(0)), &[ours.sge(0, 8 << 20)]))
            .unwrap();
        net.run(Duration::from_micros(100));
        // A region panics if it is touched once it has been dropped.
        drop(if is_remote { theirs } else { ours });
        assert_eq!(a.sent(1), [(1, status)]);
    }
}

#[test]
fn a_stray_duplicate_of_a_read_whose_region_has_gone_does_no_harm() {
    let (_, a, b) = pair(RC);
    let region = b.host.region(8, ALL_RIGHTS);
    let request = Body::ReadRequest(rxe_core::wire::Reth { remote: region.remote(0), length: 8 });
    a.perform(Operation::Read(region.remote(0)), 8);
    drop(region);
    b.hear(0, request, &[]);
    assert_eq!(a.perform(b.read_at(0), 8), Success);
}

/// Binds a new window to bytes 8 to 24 of the end's memory, for reading.
fn bind(end: &End, kind: WindowType) -> Bind {
    let rkey = end.host.adapter.keys().allocate_window(PD, kind).next();
    let bind = Bind { rkey, region: end.memory.key, addr: IOVA + 8, length: 16, access: Access::REMOTE_READ };
    assert_eq!(end.perform(Operation::Bind(bind), 0), Success);
    bind
}

fn through(rkey: Rkey, offset: u64) -> RemoteAddress {
    RemoteAddress { addr: IOVA + offset, rkey }
}

#[test]
fn a_window_opens_only_its_range_with_its_rights() {
    let (net, _a, b) = pair(RC);
    let Bind { rkey, .. } = bind(&b, WindowType::One);
    assert_eq!([8, 16].map(|offset| try_on(&net, 1, through(rkey, offset))), [Success; 2]);
    assert_eq!(
        [(1, 7), (1, 17), (0, 8)].map(|(it, at)| try_on(&net, it, through(rkey, at))),
        [RemoteAccessError; 3]
    );
}

#[test]
fn binding_a_type_1_window_again_ends_its_old_key_and_frees_its_region() {
    let (net, _a, b) = pair(RC);
    let first = bind(&b, WindowType::One);
    let second = Bind { rkey: first.rkey.next(), ..first };
    b.perform(Operation::Bind(second), 0);
    assert_eq!([first, second].map(|it| try_on(&net, 1, through(it.rkey, 8))), [RemoteAccessError, Success]);
    assert_eq!(errno(b.host.adapter.keys().ensure_no_windows(b.memory.key)), libc::EBUSY);
    b.perform(Operation::Bind(Bind { length: 0, ..second }), 0);
    assert_eq!(try_on(&net, 1, through(second.rkey, 8)), RemoteAccessError);
    assert_eq!(b.host.adapter.keys().ensure_no_windows(b.memory.key), Ok(()));
}

#[test]
fn a_type_2_window_is_open_to_its_own_qp_until_it_is_invalidated() {
    for by_peer in [false, true] {
        let (net, a, b) = pair(RC);
        let Bind { rkey, .. } = bind(&b, WindowType::Two);
        let read = || a.perform(Operation::Read(through(rkey, 8)), 8);
        assert_eq!([read(), try_on(&net, 1, through(rkey, 8))], [Success, RemoteAccessError]);
        if by_peer {
            b.receive(1);
            a.post(1, Operation::Send(Extra::Invalidate(rkey)), 3000);
            assert_eq!((b.wait(&b.recv_cq, 1)[0].extra, a.sent(1)[0].1), (Extra::Invalidate(rkey), Success));
        } else {
            assert_eq!(b.perform(Operation::LocalInvalidate(rkey), 0), Success);
        }
        assert_eq!(read(), RemoteAccessError);
    }
}

#[test]
fn a_wrong_bind_or_invalidation_is_a_bind_error() {
    let net = Net::new();
    let [plain, read_only] =
        [Access::LOCAL_WRITE, Access::MW_BIND].map(|access| net.host(1).region(64, access));
    for case in 0..7 {
        let (_a, b) = pair_on(&net, RC);
        let (one, two) = (bind(&b, WindowType::One), bind(&b, WindowType::Two));
        let operation = match case {
            0 => Operation::Bind(two),
            1 => Operation::Bind(Bind { length: 1 << 16, ..one }),
            2 => Operation::Bind(Bind { region: plain.key, ..one }),
            3 => Operation::Bind(Bind { region: read_only.key, access: Access::REMOTE_WRITE, ..one }),
            4 => Operation::Bind(Bind { region: Lkey(two.rkey.0), ..one }),
            5 => Operation::LocalInvalidate(one.rkey),
            _ => Operation::LocalInvalidate(b.memory.remote(0).rkey),
        };
        assert_eq!(b.perform(operation, 0), BindError, "case {case}");
    }
}

#[test]
fn a_window_is_no_local_key_and_dies_with_its_region() {
    let (net, a, b) = pair(RC);
    let Bind { rkey, addr, .. } = bind(&b, WindowType::One);
    b.qp.post_send(SendWr::new(1, a.write_at(0), &[Sge { addr, length: 8, lkey: Lkey(rkey.0) }])).unwrap();
    assert_eq!(b.sent(1), [(1, LocalProtectionError)]);
    drop(b);
    assert_eq!(try_on(&net, 1, through(rkey, 8)), RemoteAccessError);
}

#[test]
fn a_fast_region_is_valid_from_its_registration_to_its_invalidation() {
    let (net, _a, b) = pair(RC);
    let mut region = b.host.fast_region();
    for _ in 0..2 {
        let old = region.rkey();
        assert_eq!(try_on(&net, 0, through(old, 0)), RemoteAccessError);
        assert_eq!(b.perform(region.register(&b.memory, ALL_RIGHTS), 0), Success);
        assert_eq!(
            [old, region.rkey()].map(|rkey| try_on(&net, 0, through(rkey, 0))),
            [RemoteAccessError, Success]
        );
        assert_eq!(b.perform(Operation::LocalInvalidate(region.rkey()), 0), Success);
    }
    assert_eq!([(); 2].map(|()| b.perform(region.register(&b.memory, ALL_RIGHTS), 0)), [Success, BindError]);
}

#[test]
fn a_peer_cannot_invalidate_an_ordinary_region() {
    let (net, a, b) = pair(RC);
    b.receive(1);
    assert_eq!(a.perform(Operation::Send(Extra::Invalidate(b.memory.remote(0).rkey)), 8), RemoteAccessError);
    assert_eq!(try_on(&net, 0, b.memory.remote(0)), Success);
}

#[test]
fn a_region_in_use_answers_with_its_new_memory_and_rights_once_it_is_changed() {
    let (_, a, b) = pair(RC);
    a.memory.write(0, &[7]);
    assert_eq!(a.perform(b.write_at(0), 1), Success);
    let change = |bytes: &Arc<Bytes>, access| {
        b.host
            .adapter
            .reregister(b.memory.key, PD, Mapping::new(bytes.clone(), IOVA, access).unwrap())
            .unwrap();
    };
    let new = Bytes::new(vec![0]);
    change(&new, ALL_RIGHTS);
    b.memory.bytes.take_back();
    assert_eq!((a.perform(b.write_at(0), 1), new.with(|bytes| bytes[0])), (Success, 7));
    change(&new, Access::REMOTE_READ);
    assert_eq!(a.perform(b.write_at(0), 1), RemoteAccessError);
}
