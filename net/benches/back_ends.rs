//! io_uring beside plain sockets on loopback, in alternating rounds: `cargo bench -p urxe-net`.
#![allow(unsafe_code, clippy::print_stdout)]

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types::Fd};
use urxe_net::{Config, Datagrams, Io, Port, Receiver, Route, Sender, Waiter};

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const ROUNDS: usize = 7;

fn main() {
    println!("{:<44}{:>10}{:>10}{:>8}", "median µs", "sockets", "io_uring", "ratio");
    for (messages, segments, len) in [(1, 1, 64), (2, 1, 64), (16, 1, 1040), (2, 15, 4112)] {
        compare(&format!("send {messages} messages of {segments} x {len} B"), |io| {
            send(io, messages, segments, len)
        });
    }
    compare("half round trip, both polling", |io| exchange(io, true, 1, 64, 1) / 2);
    println!("{:<44}{:>10.2}", "the same on bare UDP sockets", bare_half_round_trip().as_secs_f64() * 1e6);
    compare("half round trip, one side waiting", |io| exchange(io, false, 1, 64, 1) / 2);
    compare("120 x 4112 B to a waiting side", |io| exchange(io, false, 120, 4112, 2));
    compare("64 x 64 B to a waiting side", |io| exchange(io, false, 64, 64, 2));
}

fn compare(name: &str, measure: impl Fn(Io) -> Duration) {
    let rounds = [(); ROUNDS].map(|()| [Io::Sockets, Io::Uring].map(&measure));
    let [sockets, uring] = [0, 1].map(|side| {
        let mut times = rounds.map(|round| round[side]);
        times.sort();
        times[ROUNDS / 2].as_secs_f64() * 1e6
    });
    println!("{name:<44}{sockets:>10.2}{uring:>10.2}{:>8.2}", uring / sockets);
}

/// The time of one `sendmmsg`, or of one submission of the same messages to a ring.
fn send(io: Io, messages: usize, segments: usize, len: usize) -> Duration {
    const CALLS: u32 = 2000;
    let [from, to] = [(); 2].map(|()| UdpSocket::bind((LOCALHOST, 0)).unwrap());
    let set = |socket: &UdpSocket, option, value: i32| {
        // SAFETY: the option is one `int`.
        let result = unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, option, (&raw const value).cast(), 4)
        };
        assert_eq!(result, 0);
    };
    set(&from, libc::UDP_SEGMENT, if segments > 1 { len as i32 } else { 0 });
    set(&to, libc::UDP_GRO, 1);
    let (address, mut bytes) = (socket2::SockAddr::from(to.local_addr().unwrap()), vec![1u8; segments * len]);
    let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: zero is valid for integers and pointers.
    let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
    (header.msg_hdr.msg_name, header.msg_hdr.msg_namelen) =
        (address.as_ptr().cast_mut().cast(), address.len());
    (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (&raw mut vector, 1);
    let (mut headers, fd, mut ring) = (vec![header; messages], from.as_raw_fd(), IoUring::new(16).unwrap());
    let entry = opcode::SendMsg::new(Fd(fd), &header.msg_hdr).flags(libc::MSG_DONTWAIT as u32).build();

    let mut total = Duration::ZERO;
    for _ in 0..CALLS {
        let start = Instant::now();
        let sent = if io == Io::Uring {
            // SAFETY: what the entry points at outlives the wait below.
            (0..messages).for_each(|_| unsafe { ring.submission().push(&entry) }.unwrap());
            ring.submit_and_wait(messages).unwrap();
            ring.completion().filter(|done| done.result() > 0).count()
        } else {
            // SAFETY: the headers point at live buffers.
            unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), messages as u32, libc::MSG_DONTWAIT) as usize }
        };
        total += start.elapsed();
        assert_eq!(sent, messages);
        (0..messages).for_each(|_| _ = to.recv(&mut [0]).unwrap());
    }
    total / CALLS
}

fn bare_half_round_trip() -> Duration {
    const TRIPS: u32 = 50_000;
    let sockets = [(); 2].map(|()| UdpSocket::bind((LOCALHOST, 0)).unwrap());
    let run = |side: usize| {
        let (socket, peer) = (&sockets[side], sockets[1 - side].local_addr().unwrap());
        socket.set_nonblocking(true).unwrap();
        for turn in 0..2 * TRIPS as usize {
            if turn % 2 == side {
                socket.send_to(&[1; 64], peer).unwrap();
            } else {
                while socket.recv_from(&mut [0; 64]).is_err() {}
            }
        }
    };
    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| run(1));
        run(0);
    });
    start.elapsed() / (2 * TRIPS)
}

struct End {
    waiter: Waiter,
    receiver: Receiver,
    sender: Sender,
    polls: bool,
    /// Datagrams that have arrived ahead of their `expect`.
    arrived: usize,
}

impl End {
    fn new((port, mut receiver): (std::sync::Arc<Port>, Receiver), polls: bool) -> End {
        let (sender, mut waiter) = (port.sender(), Waiter::new(port).unwrap());
        // Meets the other end, then stands by as a background thread does.
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(20) {
            waiter.wait(&mut receiver, Some(Duration::from_millis(2)), &mut |_: Datagrams<'_>| {});
        }
        waiter.stand_by(Some(Duration::ZERO));
        End { waiter, receiver, sender, polls, arrived: 0 }
    }

    fn send(&mut self, qp: u32, count: usize, len: usize) {
        for _ in 0..count {
            let urxe_net::Room { bytes: room, .. } =
                self.sender.reserve(&Route::new(LOCALHOST, LOCALHOST), qp, len, 0);
            room.fill(1);
            room[4..8].copy_from_slice(&qp.to_be_bytes());
            self.sender.commit();
        }
        self.sender.flush();
    }

    fn expect(&mut self, count: usize) {
        let mut idle = 0;
        while self.arrived < count {
            let mut sink = |datagrams: Datagrams<'_>| {
                self.arrived += datagrams.segments().count();
                std::hint::black_box(datagrams.bytes.iter().step_by(64).max());
            };
            idle += if self.polls {
                self.receiver.poll(&mut sink);
                1
            } else {
                self.waiter.wait(&mut self.receiver, Some(Duration::from_millis(100)), &mut sink);
                100_000
            };
            assert!(idle < 50_000_000, "datagrams were lost: raise net.core.rmem_max to 4 MiB");
        }
        self.arrived -= count;
    }
}

/// The time for `count` datagrams and a short answer, with `depth` such requests in flight.
fn exchange(io: Io, server_polls: bool, count: usize, len: usize, depth: usize) -> Duration {
    let requests = 20_000 / (1 + count * len / 16_384);
    let udp_port = UdpSocket::bind((LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let [client, server] = [(); 2].map(|()| {
        Port::open(&Config { netdev: Some("lo".into()), udp_port, io, ..Config::default() }).unwrap()
    });
    let (client_qp, server_qp) = (client.0.first_qp_range(), server.0.first_qp_range());
    let ready = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut server = End::new(server, server_polls);
            ready.wait();
            for _ in 0..requests {
                server.expect(count);
                server.send(client_qp, 1, 20);
            }
            ready.wait();
        });
        let mut client = End::new(client, true);
        ready.wait();
        let start = Instant::now();
        for sent in 1..=requests {
            client.send(server_qp, count, len);
            client.expect(usize::from(sent >= depth));
        }
        client.expect(depth - 1);
        let elapsed = start.elapsed();
        ready.wait();
        elapsed / requests as u32
    })
}
