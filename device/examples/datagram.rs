//! A datagram between two UD queue pairs, with the plain verbs: `cargo run --example datagram`.

#![allow(clippy::print_stdout)]

use std::time::{Duration, Instant};

use urxe::verbs::{
    AddressVector, Completion, Cq, Extra, Operation, Pd, Psn, Qp, QpCapacity, QpChange, QpInit, QpState,
    QpType, RecvWr, SendWr,
};
use urxe::{Access, Buffer, CompletionKind, Config, Context, Result, Status};

const QKEY: u32 = 0x1111;
const GID_INDEX: u8 = 1;
/// A received datagram starts with its IP header, in this many bytes.
const GRH: usize = 40;

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    config.udp_port = 14792;
    let context = Context::open(&config)?;
    let (pd, cq) = (context.create_pd()?, context.create_cq(2, None, 0)?);
    let (sender, receiver) = (ready_qp(&pd, &cq)?, ready_qp(&pd, &cq)?);

    // The message is at 0, and the receive at 64.
    let memory = Buffer::new(128)?;
    let region = pd.register(&memory, Access::LOCAL_WRITE)?;
    memory.write(0, b"hello")?;
    receiver.post_recv(RecvWr { wr_id: 1, sges: &[region.sge(64, 64)] })?;

    let own_address = context.port()?.gids[usize::from(GID_INDEX)];
    let way = pd.create_address_handle(&AddressVector::new(own_address, GID_INDEX))?;
    let sges = [region.sge(0, 5)];
    let mut send = SendWr::new(2, Operation::Send(Extra::None), &sges);
    send.target = way.target(receiver.qpn(), QKEY);
    sender.post_send(send)?;

    let received = next_receive(&cq)?;
    let mut message = vec![0; received.byte_len as usize - GRH];
    memory.read(64 + GRH, &mut message)?;
    assert_eq!((&message[..], received.source_qpn), (&b"hello"[..], Some(sender.qpn())));
    println!("QP {} got {:?} from QP {}", received.qpn, String::from_utf8_lossy(&message), sender.qpn());
    Ok(())
}

fn ready_qp(pd: &Pd, cq: &Cq) -> Result<Qp> {
    let capacity =
        QpCapacity { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
    let qp = pd.create_qp(&QpInit::new(QpType::Ud, cq, capacity))?;
    qp.modify(&QpChange::to(QpState::Init).pkey_index(0).port(1).qkey(QKEY))?;
    qp.modify(&QpChange::to(QpState::Rtr))?;
    qp.modify(&QpChange::to(QpState::Rts).sq_psn(Psn::new(0)))?;
    Ok(qp)
}

fn next_receive(cq: &Cq) -> Result<Completion> {
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < Duration::from_secs(30), "the datagram was lost");
        if let [completion] = *cq.poll(&mut [Completion::default()])? {
            assert_eq!(completion.status, Status::Success);
            if completion.kind == CompletionKind::Receive {
                return Ok(completion);
            }
        }
    }
}
