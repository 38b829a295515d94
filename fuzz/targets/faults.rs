//! Any text as a fault spec, and the injector under each spec that is accepted.

#![no_main]

use std::net::IpAddr;

use libfuzzer_sys::fuzz_target;
use rxe_core::fault::{Direction, Faults, Injector, Parcel};
use rxe_core::wire::{Body, Envelope, Header, Position, Service, icrc};
use rxe_core::{Extra, Instant, Psn, QpChange, Qpn, Route};

/// Far more than any spec needs: each of its 256 parts at most sets two deadlines at most, and few packets
/// are held back.
const MOST_DEADLINES: usize = 1000;

fuzz_target!(|text: &str| {
    let padded = format!(" \t{}\r\n", text.replace(',', " , ")).parse::<Faults>();
    match text.parse::<Faults>() {
        Ok(faults) => {
            assert_eq!(padded.as_ref(), Ok(&faults), "spaces matter");
            assert_eq!(
                faults.to_string().parse().as_ref(),
                Ok(&faults),
                "the printed spec means something else"
            );
            if faults.ensure_devices(&[]).is_ok() {
                assert_eq!(text.to_ascii_uppercase().parse().as_ref(), Ok(&faults), "case matters");
            }
            inject(&faults);
        }
        Err(error) => {
            let message = error.to_string();
            assert!(padded.is_err(), "spaces matter");
            assert_eq!(error.errno(), libc::EINVAL);
            assert!(
                message.len() < 1000 && !message.contains(char::is_control),
                "{message:?} is no short line"
            );
        }
    }
});

/// Sends a few packets each way, and follows the injector's deadlines to their end.
fn inject(faults: &Faults) {
    let (qpn, address) = (Qpn::new(17), IpAddr::from([192, 0, 2, 1]));
    let envelope = Envelope { route: Route::new(address, address), source_port: 1, destination_port: 2 };
    let (mut injector, mut behind) = (Injector::new(1), Vec::new());
    injector.qp_created(qpn);
    injector.qp_changed(qpn, &QpChange::default().sq_psn(Psn::new(0)).rq_psn(Psn::new(0)));
    injector.set(faults, Instant::default());
    for psn in (0..4).map(Psn::new) {
        let mut packet = [0; 12 + icrc::ICRC_LEN];
        Header::new(Service::Rc, qpn, psn, Body::Send(Position::Only, Extra::None)).write(0, &mut packet);
        injector.posted(qpn);
        for direction in [Direction::Out, Direction::In] {
            injector.admit(
                direction,
                &Parcel::new(envelope, 0, qpn, &packet[..]),
                Instant::default(),
                &mut behind,
            );
        }
    }
    for _ in 0..MOST_DEADLINES {
        let now = injector.deadline();
        if now == Instant::NEVER {
            return behind.iter_mut().for_each(|parcel| _ = parcel.finish(1, 0));
        }
        while injector.next_action(now).is_some() {}
        for direction in [Direction::Out, Direction::In] {
            behind.extend(std::iter::from_fn(|| injector.release(direction, now)));
        }
    }
    panic!("the injector's deadlines never end");
}
