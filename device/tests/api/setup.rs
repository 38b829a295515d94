//! Connecting.

use urxe::{Connection, Endpoint, Options};

use crate::{next, pair};

#[test]
fn an_end_takes_receives_before_it_is_connected_and_sends_only_after() {
    let context = pair().0.context().clone();
    let [mut a, mut b] = [(); 2].map(|()| Connection::new(&context, Options::default()).unwrap());
    b.recv(vec![0; 8]).unwrap();
    let early = a.send("early").unwrap_err();
    assert!(early.to_string().contains("connect"), "{early}");

    a.connect(b.endpoint().to_string().parse().unwrap()).unwrap();
    // The peer may be a little late.
    a.send(early.buffer).unwrap();
    b.connect(a.endpoint()).unwrap();
    assert_eq!(next(&mut b).bytes(), Ok(&b"early"[..]));
    assert_eq!(a.connect(b.endpoint()).unwrap_err().errno(), libc::EISCONN);
}

#[test]
fn an_address_that_the_device_lacks_is_refused() {
    let options = Options::default().address("203.0.113.9".parse().unwrap());
    let error = Connection::new(pair().0.context(), options).unwrap_err();
    assert!(error.to_string().contains("203.0.113.9") && error.to_string().contains("127.0.0.1"), "{error}");
}

#[test]
fn an_endpoint_is_read_as_people_paste_it() {
    let endpoint: Endpoint = " FE80::1/00A1B2/ffffff/4096\r\n".parse().unwrap();
    assert_eq!(endpoint.to_string(), "fe80::1/00a1b2/ffffff/4096");
}

#[test]
fn a_wrong_endpoint_is_refused_with_the_form() {
    for text in
        ["", "::1/1/1", "::1/1/1/256/1", "host/1/1/256", "::1/1000000/1/256", "::1/1/g/256", "::1/1/1/1500"]
    {
        let error = text.parse::<Endpoint>().unwrap_err();
        assert!(error.to_string().contains("ADDRESS/QPN/PSN/MTU"), "{text}");
    }
}
