//! Another process on the same port, which answers each datagram with a receipt.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};
use urxe_net::{Io, Route};

use crate::fixture::{Got, LIMIT, Node, packet, this_test, word};

const ROLE: &str = "NET_TEST_NEIGHBOUR";
/// Where a datagram names the QP that its receipt goes to, and a receipt its sender.
const REPLY_TO: usize = 12;

pub struct Neighbour {
    child: Child,
    pub qp: u32,
}

impl Neighbour {
    pub fn start(io: Io) -> Neighbour {
        Neighbour::with(io, "", 0)
    }

    /// Starts a neighbour that claims `service`, and serves the default device if `netdev` is empty.
    pub fn with(io: Io, netdev: &str, service: u32) -> Neighbour {
        let mut command = this_test(Command::new(std::env::current_exe().unwrap()));
        command.env(ROLE, format!("{io},{netdev},{service}")).stdout(Stdio::null()).stderr(Stdio::piped());
        let (mut child, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stderr.take().unwrap()).read_line(&mut line).unwrap();
        Neighbour { child, qp: line.trim().parse().expect(&line) }
    }

    pub fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

pub fn serve_if_asked() {
    let Ok(role) = std::env::var(ROLE) else { return };
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let [io, netdev, service] = role.split(',').collect::<Vec<_>>()[..] else { panic!("{role}") };
    let mut node = Node::on(Some(netdev).filter(|name| !name.is_empty()), io.parse().unwrap());
    let service = Some(service.parse().unwrap()).filter(|&service| service != 0);
    let _claim = service.map(|service| node.port.claim_service(service, None).unwrap());
    eprintln!("{}", node.qp);
    loop {
        node.step(LIMIT);
        while let Some(got) = node.got.pop_front() {
            let receipt = from(node.qp, packet(word(&got.bytes, REPLY_TO), got.serial(), 16));
            // A receipt for a node that has gone is nobody's, and must not be answered in turn.
            if got.bytes.len() > receipt.len() {
                node.send(Route::new(got.route.destination, got.route.source), &receipt);
            }
        }
    }
}

/// Has the receipt for `datagram` go to `qp`.
pub fn from(qp: u32, mut datagram: Vec<u8>) -> Vec<u8> {
    datagram[REPLY_TO..][..4].copy_from_slice(&qp.to_be_bytes());
    datagram
}

/// Who sent a receipt. For the datagram itself, whom its receipt would go to.
pub fn signer(got: &Got) -> u32 {
    word(&got.bytes, REPLY_TO)
}

/// The QP of the member that takes `datagram`, which may be `node`.
pub fn taker(node: &mut Node, route: Route, datagram: Vec<u8>) -> u32 {
    node.send(route, &from(node.qp, datagram));
    signer(&node.next())
}
