//! Being a guest in another program's process.

use std::cell::RefCell;
use std::fs::File;
use std::net::UdpSocket;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, waitpid};
use urxe_net::{Config, Exposed, Generation, Io, Port, ProcessLocal};

use crate::fixture::*;
use crate::neighbour::{Neighbour, from, signer, taker};

fn in_a_child(work: impl FnOnce()) {
    // SAFETY: the process's only other thread is waiting for this one.
    match unsafe { libc::fork() } {
        // SAFETY: ends the child without running the parent's exit handlers.
        0 => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()) },
        pid => assert_eq!(
            waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
            Some(0)
        ),
    }
}

pub fn use_up_descriptors() -> Vec<File> {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    setrlimit(Nofile, Rlimit { current: Some(128), ..getrlimit(Nofile) }).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

#[test]
fn a_forked_child_holds_nothing_and_harms_nothing() {
    on_each_back_end(|io| {
        let exposed = Exposed::from(std::os::fd::OwnedFd::from(File::open("/dev/null").unwrap()));
        let (before, generation) = (descriptors(), Generation::current());
        let mut node = Node::open(io);
        node.port.join(ip("239.1.2.3")).unwrap();
        node.rest();
        let mut inherited =
            Some(ProcessLocal::new((node.port.claim_service(7, None).unwrap(), RefCell::new(node))));
        in_a_child(|| {
            assert_eq!((descriptors(), generation.is_current()), (before, false));
            let files: Vec<_> = (0..30).map(|_| File::open("/dev/null").unwrap()).collect();
            assert!(inherited.take().unwrap().get().is_none());
            assert_eq!(descriptors(), before + files.len());

            let mut fresh = Node::open(io);
            assert!(fresh.port.claim_service(7, None).is_err());
            let fresh_qp = fresh.qp;
            assert_eq!(taker(&mut fresh, local(), packet(fresh_qp, 0, 32)), fresh_qp);
            rustix::fs::fstat(&exposed).unwrap();
        });
        let mut node = inherited.as_ref().and_then(ProcessLocal::get).unwrap().1.borrow_mut();
        let packet = packet(node.qp, 2, 16);
        node.send(local(), &packet);
        assert_eq!(node.next().serial(), 2);
    });
}

#[test]
fn a_closed_port_leaves_nothing_behind() {
    on_each_back_end(|io| {
        let before = descriptors();
        for _ in 0..10 {
            let mut node = Node::open(io);
            let _outlives = node.port.claim_service(7, None).unwrap();
            node.step(Duration::ZERO);
            drop(node);
            UdpSocket::bind((V4, PORT)).unwrap();
        }
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn opening_without_descriptors_fails_cleanly() {
    isolated(|| {
        let mut files = use_up_descriptors();
        while let Err(error) = Port::open(&Config::default()) {
            assert!(error.errno() == libc::EMFILE && error.to_string().contains("ulimit"), "{error}");
            files.pop().unwrap();
        }
    });
}

#[test]
fn a_member_out_of_descriptors_keeps_its_traffic_and_does_not_spin() {
    on_each_back_end(|io| {
        let mut node = Node::open(io);
        let neighbour = Neighbour::start(Io::Sockets);
        node.port.watch_neighbour(V4, neighbour.qp);
        let (_claim, mut caller) = (node.port.claim_service(7, None).unwrap(), Node::open(Io::Sockets));
        caller.port.watch_neighbour(V4, node.qp);
        caller.send(local(), &mad(0x10, caller.qp, 0, 7));
        caller.rest();
        let files = use_up_descriptors();
        let start = std::time::Instant::now();
        let left = || Duration::from_millis(300).checked_sub(start.elapsed());
        let wake_ups = std::iter::from_fn(left).map(|left| node.step(left)).count();
        assert!(wake_ups < 300, "{wake_ups}");
        node.send(local(), &from(node.qp, packet(neighbour.qp, 0, 32)));
        // The request comes too, if the neighbour's answer to the watch has freed a descriptor.
        while signer(&node.next()) != neighbour.qp {}
        drop(files);
        drop(node);
        caller.next_notice();
    });
}
