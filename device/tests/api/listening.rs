//! Connecting by address, and the ways in which such a connection ends.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use urxe::verbs::{Operation, Rkey};
use urxe::{Access, Buffer, ConnectError, Connection, Context, Listener, Options, RemoteAddress, Status};

use crate::{TIMEOUT, connected, device, device_on, inject, listen, next, on_tokio};

fn call(
    context: &Context,
    listener: &Listener,
    options: Options,
) -> thread::JoinHandle<Result<Connection, ConnectError>> {
    let (context, address) = (context.clone(), listener.local_address());
    thread::spawn(move || Connection::connect_to(&context, address, b"hello", options))
}

fn padded(text: &[u8], len: usize) -> Vec<u8> {
    [text, &vec![0; len - text.len()]].concat()
}

#[track_caller]
fn assert_peer_has_gone(connection: &mut Connection) {
    let flushed = next(connection);
    assert_eq!((flushed.status, flushed.disconnected), (Status::Flushed, true));
    assert_eq!(flushed.bytes().unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn private_data_goes_both_ways_and_can_name_a_region() {
    let context = device();
    let listener = listen(&context, Options::default());
    let client = call(&context, &listener, Options::default());
    let request = listener.wait(TIMEOUT).unwrap();
    assert_eq!(request.private_data(), padded(b"hello", 56));
    let (memory, from) = (Buffer::new(8).unwrap(), request.peer_address());
    memory.write(0, b"abcdefgh").unwrap();
    let region = request.expose(&memory, Access::REMOTE_READ).unwrap();
    let server = request.accept(&region.at(0).to_bytes()).unwrap();
    assert_eq!((server.peer_address(), server.private_data()), (Some(from), &padded(b"hello", 56)[..]));

    let mut client = client.join().unwrap().unwrap();
    assert_eq!((client.peer_address(), client.private_data().len()), (Some(listener.local_address()), 196));
    let start = RemoteAddress::from_bytes(*client.private_data().first_chunk().unwrap());
    drop(listener);
    client.read(start.offset(5), vec![0; 3]).unwrap();
    assert_eq!(next(&mut client).bytes(), Ok(&b"fgh"[..]));
}

#[test]
fn a_client_learns_why_it_was_refused() {
    let (context, options) = (device(), Options::default());
    let listener = listen(&context, options);
    let refusal = |answer: &dyn Fn(urxe::Request)| {
        let client = call(&context, &listener, options);
        answer(listener.wait(TIMEOUT).unwrap());
        let refusal = client.join().unwrap().unwrap_err();
        assert_eq!(refusal.error.kind(), ErrorKind::ConnectionRefused);
        refusal.private_data
    };
    assert_eq!(refusal(&|request| request.reject(b"full").unwrap()), padded(b"full", 148));
    assert_eq!(refusal(&drop), [0; 148]);
    refusal(&|request| assert!(request.accept(&[0; 197]).unwrap_err().to_string().contains("196")));

    let address = listener.local_address();
    let too_long = Connection::connect_to(&context, address, &[0; 57], options).unwrap_err();
    assert!(too_long.error.kind() == ErrorKind::InvalidInput && too_long.to_string().contains("56"));
    drop(listener);
    let nobody = Connection::connect_to(&context, address, b"", options).unwrap_err();
    assert!(
        nobody.error.kind() == ErrorKind::ConnectionRefused && nobody.to_string().contains("nobody listens")
    );
}

#[test]
fn a_client_gives_up_at_its_timeout_and_a_late_accept_says_so() {
    let context = device();
    let listener = listen(&context, Options::default());
    assert_eq!(listener.wait(Duration::from_millis(1)).unwrap_err().kind(), ErrorKind::TimedOut);
    let client = call(&context, &listener, Options::default().connect_timeout(Duration::from_millis(50)));
    let request = listener.wait(TIMEOUT).unwrap();
    assert_eq!(client.join().unwrap().unwrap_err().error.kind(), ErrorKind::TimedOut);
    assert_eq!(request.accept(b"").unwrap_err().kind(), ErrorKind::ConnectionAborted);
}

#[test]
fn dropping_the_future_of_a_connect_withdraws_it() {
    let context = device();
    let listener = listen(&context, Options::default());
    let address = listener.local_address();
    on_tokio(async {
        let client = tokio::spawn(async move {
            Connection::connect_to_async(&context, address, b"", Options::default()).await
        });
        let request = listener.request().await.unwrap();
        client.abort();
        assert!(client.await.unwrap_err().is_cancelled());
        assert_eq!(request.accept_async(b"").await.unwrap_err().kind(), ErrorKind::ConnectionAborted);
    });
}

#[test]
fn waiting_work_learns_that_the_peer_has_dropped_or_drained_its_end() {
    for (is_server, drains) in [(false, false), (false, true), (true, false), (true, true)] {
        let (client, server) = connected(Options::default());
        let (mut staying, mut leaving) = if is_server { (server, client) } else { (client, server) };
        staying.recv(vec![0; 4]).and_then(|_| staying.recv(vec![7; 4])).unwrap();
        // This send waits for a receive that never comes.
        staying.send("unread").unwrap();
        leaving.send("last").unwrap();
        next(&mut leaving).bytes().unwrap();
        let _kept = drains.then(|| leaving.drain().map(|_| leaving.clone()).unwrap());
        drop(leaving);

        assert_eq!(next(&mut staying).bytes(), Ok(&b"last"[..]));
        (0..2).for_each(|_| assert_peer_has_gone(&mut staying));
        staying.send("late").unwrap();
        assert_peer_has_gone(&mut staying);
    }
}

#[test]
fn an_end_that_fails_tells_its_peer_and_does_not_blame_it() {
    let (mut client, mut server) = connected(Options::default());
    server.recv(vec![0]).and_then(|_| client.recv(vec![0])).unwrap();
    // No such window exists, which only this end sees.
    client.post(Operation::LocalInvalidate(Rkey(0)), []).unwrap();
    assert_eq!([next(&mut client), next(&mut client)].map(|it| it.disconnected), [false; 2]);
    assert_peer_has_gone(&mut server);
}

#[test]
fn a_keepalive_finds_a_peer_that_has_gone_silent() {
    let options = Options::default().keepalive(Duration::from_millis(5)).retries(1);
    let (client, server) = connected(options);
    let unmanaged = Connection::pair(&device(), options).unwrap();
    for (peer, mut waiting) in [(client, server), unmanaged] {
        waiting.recv(vec![0]).unwrap();
        inject(peer.context(), "loss=100%");
        assert_peer_has_gone(&mut waiting);
    }
}

#[test]
fn keepalives_take_no_slot_and_give_no_completion_even_on_a_strict_device() {
    let mut config = urxe::Config::default();
    (config.udp_port, config.strict) = (0, true);
    let options = Options::default().keepalive(Duration::from_millis(1)).send_depth(1).cq_entries(1);
    let (mut a, mut b) = Connection::pair(&Context::open(&config).unwrap(), options).unwrap();
    let sent = |a: &Connection| a.context().counters().unwrap().sent_pkts;
    for _ in 0..3 {
        let before = sent(&b);
        b.recv(vec![0]).unwrap();
        crate::until(|| b.poll() == Ok(None) && sent(&b) > before + 10);
        a.send([1]).unwrap();
        assert_eq!(
            [next(&mut a), next(&mut b)].map(|it| (it.status, it.buffer[0])),
            [(Status::Success, 1); 2]
        );
    }

    let (mut client, _server) = connected(Options::default().send_depth(1).keepalive(TIMEOUT));
    client.send("one").unwrap();
    assert_eq!(client.send("two").unwrap_err().error.kind(), ErrorKind::WouldBlock);
}

#[test]
fn many_clients_connect_at_once_to_tasks_that_share_a_listener() {
    let server = device();
    let (client, listener) =
        (device_on(server.udp_port()), std::sync::Arc::new(listen(&server, Options::default())));
    let address = listener.local_address();
    on_tokio(async {
        for listener in [listener.clone(), listener] {
            tokio::spawn(async move {
                loop {
                    let mut connection = listener.request().await.unwrap().accept_async(b"").await.unwrap();
                    connection.send(&connection.private_data().to_vec()[..1]).unwrap();
                    connection.completion().await.unwrap();
                }
            });
        }
        let calls = (0..100).map(|number| {
            let context = client.clone();
            tokio::spawn(async move {
                let mut connection =
                    Connection::connect_to_async(&context, address, &[number], Options::default())
                        .await
                        .unwrap();
                connection.recv(vec![0]).unwrap();
                assert_eq!(connection.completion().await.unwrap().bytes(), Ok(&[number][..]));
            })
        });
        for call in calls.collect::<Vec<_>>() {
            call.await.unwrap();
        }
    });
}
