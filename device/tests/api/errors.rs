//! What errors say, and the small types that programs parse.

use std::io::{self, ErrorKind};
use std::net::UdpSocket;
use std::time::Duration;

use urxe::verbs::Rkey;
use urxe::{Access, Buffer, Config, Connection, Context, Listener, Options, RemoteAddress, Status};

use crate::{device, inject, listen, next, pair, pair_with};

fn kind(error: impl Into<io::Error>) -> ErrorKind {
    error.into().kind()
}

#[test]
fn a_refusal_has_the_kind_that_a_socket_would_give() {
    let (mut a, _b) = pair_with(Options::default().send_depth(1).recv_depth(1));
    a.send("x").and_then(|_| a.recv(vec![0])).unwrap();
    assert_eq!([a.send("x"), a.recv(vec![0])].map(|it| kind(it.unwrap_err())), [ErrorKind::WouldBlock; 2]);
    assert_eq!(kind(a.wait(Duration::ZERO).unwrap_err()), ErrorKind::TimedOut);
    assert_eq!(kind(a.wait_for(7, Duration::MAX).unwrap_err()), ErrorKind::InvalidInput);
    assert_eq!(kind(Buffer::new(usize::MAX).unwrap_err()), ErrorKind::OutOfMemory);

    let mut new = Connection::new(a.context(), Options::default()).unwrap();
    assert_eq!(kind(new.send("x").unwrap_err()), ErrorKind::NotConnected);
    let listener = listen(a.context(), Options::default());
    let bind = |address: &str| {
        kind(Listener::bind(a.context(), address.parse().unwrap(), Options::default()).unwrap_err())
    };
    let port = listener.local_address().port();
    assert_eq!(
        [bind(&format!("127.0.0.1:{port}")), bind(&format!("0.0.0.0:{port}"))],
        [ErrorKind::AddrInUse; 2]
    );
    assert_eq!(bind("203.0.113.9:1"), ErrorKind::AddrNotAvailable);
}

#[test]
fn a_failed_request_has_the_kind_of_its_cause() {
    let failure = |connection: &mut Connection| kind(next(connection).bytes().unwrap_err());

    let (mut a, b) = pair();
    let region = b.expose(&Buffer::new(8).unwrap(), Access::REMOTE_READ).unwrap();
    a.write(region.at(0), "x").and_then(|_| a.send("behind")).unwrap();
    assert_eq!(
        [failure(&mut a), failure(&mut a)],
        [ErrorKind::PermissionDenied, ErrorKind::ConnectionAborted]
    );

    let (mut a, mut b) = pair();
    b.recv(vec![0; 1]).and_then(|_| a.send("too long")).unwrap();
    assert_eq!([failure(&mut a), failure(&mut b)], [ErrorKind::InvalidData; 2]);
}

#[test]
fn an_error_names_a_field_of_the_config_and_no_option_of_the_command() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let open = |change: &dyn Fn(&mut Config)| {
        let mut config = Config::default();
        config.udp_port = 0;
        change(&mut config);
        Context::open(&config).unwrap_err()
    };
    let bind = Listener::bind(&device(), "203.0.113.9:1".parse().unwrap(), Options::default());
    for (error, field, kind) in [
        (open(&|it| it.netdevs = vec!["no such".into()]), "Config::netdevs", ErrorKind::NotFound),
        (
            open(&|it| it.udp_port = taken.local_addr().unwrap().port()),
            "Config::udp_port",
            ErrorKind::AddrInUse,
        ),
        (open(&|it| it.pcap = Some("/dev/null/x".into())), "Config::pcap", ErrorKind::NotADirectory),
        (bind.unwrap_err(), "Config::netdevs", ErrorKind::AddrNotAvailable),
    ] {
        let text = error.to_string();
        assert!(text.contains(field) && !text.contains("--") && error.kind() == kind, "{error:?}");
    }
}

#[test]
fn timeout_and_retries_decide_how_long_a_silence_is_outlasted() {
    let (default, brief) = (Options::default(), Duration::from_millis(20));
    for (options, status) in [
        (default, Status::Success),
        (default.timeout(brief), Status::RetryExceeded),
        (default.retries(0), Status::RetryExceeded),
        (default.retries(0).timeout(Duration::from_secs(10)), Status::Success),
    ] {
        let (mut a, mut b) = pair_with(options);
        b.recv(vec![0; 1]).unwrap();
        // A failure is awaited under a cut that outlasts the options, but not the defaults.
        inject(a.context(), if status == Status::Success { "cut=400ms" } else { "cut=1500ms" });
        a.send("x").unwrap();
        let sent = next(&mut a);
        assert_eq!((sent.status, sent.disconnected), (status, status != Status::Success), "{options:?}");
        assert!(sent.bytes().err().is_none_or(|error| error.kind() == ErrorKind::TimedOut));
    }
}

#[test]
fn rnr_retries_bound_the_wait_for_a_receive() {
    let (mut a, _b) = pair_with(Options::default().rnr_retries(2));
    a.send("x").unwrap();
    assert_eq!(next(&mut a).status, Status::RnrRetryExceeded);
}

#[test]
fn an_option_out_of_range_is_named() {
    let (context, default) = (device(), Options::default());
    for (options, name) in [
        (default.retries(8), "retries"),
        (default.rnr_retries(8), "rnr_retries"),
        (default.keepalive(Duration::ZERO), "keepalive"),
    ] {
        let bound = Listener::bind(&context, "127.0.0.1:0".parse().unwrap(), options);
        for error in [Connection::new(&context, options).unwrap_err(), bound.unwrap_err()] {
            assert!(
                error.to_string().starts_with(name) && error.kind() == ErrorKind::InvalidInput,
                "{error}"
            );
        }
    }
}

#[test]
fn a_remote_address_has_a_text_and_a_byte_form() {
    let at = RemoteAddress { addr: 0x0102_0304_0506_0700, rkey: Rkey(0x000a_0b0c) }.offset(8);
    assert_eq!(at.to_bytes(), [1, 2, 3, 4, 5, 6, 7, 8, 0, 10, 11, 12]);
    assert_eq!(
        (RemoteAddress::from_bytes(at.to_bytes()), at.to_string().as_str()),
        (at, "102030405060708/000a0b0c")
    );
    for text in [&at.to_string(), " 0x102030405060708 / 0XA0B0C\r\n"] {
        assert_eq!(text.parse(), Ok(at));
    }
    for text in ["", "1", "1/", "g/1", "1/100000000", "1/2/3", "-1/1"] {
        assert!(text.parse::<RemoteAddress>().unwrap_err().to_string().contains("ADDRESS/KEY"), "{text}");
    }
    assert_eq!(at.offset(u64::MAX).addr, u64::MAX);
}
