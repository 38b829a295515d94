use std::collections::VecDeque;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use urxe_net::{
    Addressee, Config, Datagrams, GSI, Io, Link, Notice, Port, QP_RANGE, Receiver, Route, Sender, Waiter,
};

pub const V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub const V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);
pub const NEAR_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
pub const FAR_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
pub const PORT: u16 = 4791;
/// A datagram's source QP is this number plus the datagram's serial number.
pub const SOURCE_QP: u32 = 8;
pub const LIMIT: Duration = Duration::from_secs(20);
const ISOLATED: &str = "NET_TEST_ISOLATED";

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Adds the arguments that run only the current test to `command`, which must end in this test binary.
pub fn this_test(mut command: Command) -> Command {
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--test-threads=2"]);
    command
}

/// Runs `test` in a new process, in a new network namespace whose loopback is up.
pub fn isolated(test: impl FnOnce()) {
    crate::neighbour::serve_if_asked();
    if std::env::var_os(ISOLATED).is_some() {
        shell("ip link set lo up");
        return test();
    }
    let mut command = Command::new("timeout");
    command.args(["120", "unshare", "--map-root-user", "--net"]).arg(std::env::current_exe().unwrap());
    let output = this_test(command).env(ISOLATED, "1").output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

/// Runs `test` on each back end, and on sockets alone where a sandbox refuses io_uring.
pub fn on_each_back_end(test: impl Fn(Io)) {
    isolated(|| {
        test(Io::Sockets);
        test(if io_uring::IoUring::new(1).is_ok() { Io::Uring } else { Io::Auto });
    });
}

pub fn shell(script: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    assert!(
        Command::new("sh").env("PATH", path).args(["-ec", script]).status().unwrap().success(),
        "{script}"
    );
}

/// Joins this namespace (`near`: 10.0.0.1, fd00::1, fe80::1) to a new one (`far`: the same with 2),
/// and opens a node there.
pub fn far_host(io: Io) -> Node {
    let configure = |name: &str, n: u8| {
        shell(&format!(
            "ip link set {name} addrgenmode none; ip address add 10.0.0.{n}/24 dev {name}
             ip address add fd00::{n}/64 dev {name} nodad; ip address add fe80::{n}/64 dev {name} nodad
             ip link set {name} up"
        ));
    };
    let home = rustix::thread::gettid().as_raw_nonzero();
    let far = || {
        // SAFETY: this unshares no descriptor table.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        shell(&format!("ip link set lo up; ip link add name far type veth peer name near netns {home}"));
        configure("far", 2);
        (open(Some("far"), io), namespace())
    };
    let (port, namespace) = std::thread::scope(|scope| scope.spawn(far).join().unwrap());
    configure("near", 1);
    Node::new(port, Some(namespace))
}

fn namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

pub fn within<T>(home: &Option<File>, work: impl FnOnce() -> T) -> T {
    let Some(home) = home else { return work() };
    let back = namespace();
    move_into_link_name_space(home.as_fd(), None).unwrap();
    let result = work();
    move_into_link_name_space(back.as_fd(), None).unwrap();
    result
}

/// Waits until each address of the link made by `far_host` answers, since a new link drops packets.
pub fn warm_up(near: &mut Node, far: &mut Node) {
    for (from, to) in [("10.0.0.2", "10.0.0.1"), ("fd00::2", "fd00::1"), ("fe80::2", "fe80::1")] {
        let (start, qp) = (Instant::now(), near.qp);
        near.got.clear();
        while near.got.is_empty() {
            assert!(start.elapsed() < LIMIT, "{to} does not answer");
            far.send(Route::new(ip(from), ip(to)), &packet(qp, 0, 16));
            near.step(Duration::from_millis(20));
        }
        far.send(Route::new(ip(from), ip(to)), &packet(qp, 1, 16));
        while near.next().serial() != 1 {}
    }
}

/// A datagram for `qp`, with a serial number where the PSN would be.
pub fn packet(qp: u32, serial: u32, len: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..len).map(|i| (i as u32 + serial) as u8).collect();
    bytes[4..8].copy_from_slice(&qp.to_be_bytes());
    bytes[8..12].copy_from_slice(&serial.to_be_bytes());
    bytes
}

/// A CM message.
pub fn mad(attribute: u16, local_id: u32, remote_id: u32, service: u32) -> Vec<u8> {
    let mut bytes = packet(1, 0, 280);
    bytes[21] = 7;
    bytes[36..38].copy_from_slice(&attribute.to_be_bytes());
    for (at, value) in [(28, service), (44, local_id), (48, remote_id), (56, service)] {
        bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
    }
    bytes
}

/// A message from one urxe QP to another.
pub fn vendor_mad(from: u32, to: u32) -> Vec<u8> {
    let mut bytes = mad(urxe_net::VENDOR_ATTRIBUTE, from, to, 0);
    bytes[21] = urxe_net::VENDOR_CLASS;
    bytes
}

pub fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap())
}

#[derive(Debug)]
pub struct Got {
    pub route: Route,
    pub source: SocketAddr,
    pub bytes: Vec<u8>,
    /// How many datagrams arrived with it.
    pub batch: usize,
    pub waited: Duration,
    pub follows_overflow: bool,
}

impl Got {
    pub fn serial(&self) -> u32 {
        word(&self.bytes, 8)
    }
}

pub fn record(got: &mut VecDeque<Got>) -> impl FnMut(Datagrams<'_>) {
    |datagrams| {
        let Datagrams { source, destination, traffic_class, hop_limit, waited, follows_overflow, .. } =
            datagrams;
        let route = Route { source: source.ip(), destination, traffic_class, hop_limit, flow_label: 0 };
        let batch = datagrams.segments().count();
        got.extend(datagrams.segments().map(|bytes| Got {
            route,
            source,
            bytes: bytes.to_vec(),
            batch,
            waited,
            follows_overflow,
        }));
    }
}

pub fn open(netdev: Option<&str>, io: Io) -> (Arc<Port>, Receiver) {
    Port::open(&Config { netdev: netdev.map(String::from), udp_port: PORT, io, ..Config::default() }).unwrap()
}

/// A port that runs only when the test steps it.
pub struct Node {
    pub waiter: Waiter,
    pub receiver: Receiver,
    pub sender: Sender,
    pub port: Arc<Port>,
    pub qp: u32,
    pub got: VecDeque<Got>,
    /// The network namespace, if that is not the test's.
    pub home: Option<File>,
}

impl Node {
    pub fn open(io: Io) -> Node {
        Node::on(None, io)
    }

    pub fn on(netdev: Option<&str>, io: Io) -> Node {
        Node::new(open(netdev, io), None)
    }

    pub fn new((port, receiver): (Arc<Port>, Receiver), home: Option<File>) -> Node {
        let (waiter, sender) = (Waiter::new(port.clone()).unwrap(), port.sender());
        Node { waiter, receiver, sender, qp: port.first_qp_range() + 5, port, got: VecDeque::new(), home }
    }

    /// Returns the identification that the datagram will carry.
    pub fn queue(&mut self, route: Route, bytes: &[u8]) -> u16 {
        let source_qp = if word(bytes, 4) == GSI { GSI } else { SOURCE_QP + word(bytes, 8) };
        let room = self.sender.reserve(&route, Addressee::of(bytes).qp(), bytes.len(), source_qp);
        room.bytes.copy_from_slice(bytes);
        let identification = room.identification;
        self.sender.commit();
        identification
    }

    pub fn send(&mut self, route: Route, bytes: &[u8]) {
        self.queue(route, bytes);
        self.sender.flush();
    }

    pub fn step(&mut self, timeout: Duration) -> usize {
        let wait = || {
            let timeout = self.port.run_timers().map_or(timeout, |next| next.min(timeout));
            self.waiter.wait(&mut self.receiver, Some(timeout), &mut record(&mut self.got))
        };
        within(&self.home, wait)
    }

    pub fn join(&self, group: IpAddr) {
        within(&self.home, || self.port.join(group).unwrap());
    }

    pub fn until<T>(&mut self, mut done: impl FnMut(&mut Node) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(result) = done(self) {
                return result;
            }
            assert!(start.elapsed() < LIMIT, "waited in vain");
            self.step(Duration::from_millis(20));
        }
    }

    pub fn next(&mut self) -> Got {
        self.until(|node| node.got.pop_front())
    }

    pub fn next_notice(&mut self) -> Notice {
        self.until(|node| node.waiter.next_notice())
    }

    /// Runs until a notice tells of a link that is as `wanted`.
    pub fn await_link(&mut self, wanted: impl Fn(&Link) -> bool) {
        while !matches!(self.next_notice(), Notice::LinkChanged { after, .. } if wanted(&after)) {}
        assert!(wanted(&self.port.link()));
    }

    /// Runs until the follow-ups of the last change are over.
    pub fn rest(&mut self) {
        let quiet = Duration::from_millis(100);
        self.until(|node| {
            let start = Instant::now();
            node.step(quiet);
            (start.elapsed() >= quiet).then_some(())
        });
    }
}

/// Where the packets for `qp` go on its own host.
pub fn port_of(qp: u32) -> u16 {
    61_000 + (qp / QP_RANGE) as u16
}

pub fn local() -> Route {
    Route::new(V4, V4)
}

pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Makes the system call `number` fail with `EPERM` in this thread and its children, if its third
/// argument is `argument`.
pub fn refuse(number: libc::c_long, argument: Option<i32>) {
    answer_with(libc::EPERM, number, argument);
}

/// As [`refuse`], but the call does nothing and succeeds, as in gVisor.
pub fn ignore(number: libc::c_long, argument: Option<i32>) {
    answer_with(0, number, argument);
}

fn answer_with(errno: i32, number: libc::c_long, argument: Option<i32>) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let (load, answer) = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, libc::BPF_RET);
    let compare = if argument.is_some() { libc::BPF_JEQ } else { libc::BPF_JGE };
    let mut filter = [
        step(load, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, number as u32, 3),
        step(load, 32, 0),
        step(libc::BPF_JMP | compare, argument.unwrap_or(0) as u32, 1),
        step(answer, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(answer, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(result, 0);
}
