//! What version 0.1 promised, and a change to `Connection` could break with no other test noticing.

use std::io;
use std::time::Duration;

use urxe::verbs::{Cq, Operation, Qp, SendQueue, SendWr};
use urxe::{
    Access, Buffer, Completion, Connection, Context, Endpoint, Options, Refused, Region, RemoteAddress,
    Result, Status,
};

use crate::{next, pair};

type Posted = Result<u64, Refused>;

// Programs pass these as values, so even a change from `&mut self` to `&self` would stop them compiling.
const _: () = {
    let _: fn(&Context, Options) -> Result<Connection> = Connection::new;
    let _: fn(&mut Connection, Endpoint) -> Result<()> = Connection::connect;
    let _: fn(&mut Connection, Vec<u8>) -> Posted = Connection::recv;
    let _: fn(&mut Connection, Vec<u8>) -> Posted = Connection::send;
    let _: fn(&mut Connection, RemoteAddress, Vec<u8>) -> Posted = Connection::write;
    let _: fn(&mut Connection, RemoteAddress, Vec<u8>) -> Posted = Connection::read;
    let _: fn(&mut Connection, Operation, Vec<u8>) -> Posted = Connection::post;
    let _: fn(&Connection, &Buffer, Access) -> Result<Region> = Connection::expose;
    let _: fn(&mut Connection) -> Result<Option<Completion>> = Connection::poll;
    let _: fn(&mut Connection, Duration) -> Result<Completion> = Connection::wait;
    let _: fn(&mut Connection) -> Result<Vec<Completion>> = Connection::drain;
    let _: fn(&Qp) -> Result<SendQueue<'_>> = Qp::send_queue;
    let _: fn(&mut SendQueue<'static>, &SendWr<'_>, u32) -> Result<()> = SendQueue::check;

    const fn is_shareable<T: Send + Sync + Unpin>() {}
    is_shareable::<(Connection, Region, Completion, Refused, Qp, Cq, Context)>();
    const fn is_plain<T: Copy + Eq>() {}
    is_plain::<(Options, Endpoint, RemoteAddress)>();
};

#[test]
fn an_end_of_a_pair_hears_nothing_of_the_others_going() {
    let (mut a, b) = pair();
    a.recv(vec![0; 1]).unwrap();
    drop(b);
    let timeout = io::Error::from(a.wait(Duration::from_millis(20)).unwrap_err());
    assert_eq!(timeout.kind(), io::ErrorKind::TimedOut);

    a.send("lost").unwrap();
    let (sent, received) = (next(&mut a), next(&mut a));
    assert_eq!((sent.status, received.status), (Status::RetryExceeded, Status::Flushed));
    assert_eq!([sent, received].map(|it| it.bytes().unwrap_err().errno()), [libc::EIO; 2]);
}
