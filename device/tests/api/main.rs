//! The top level of the crate, as a user has it. Each test has a device on a UDP port of its own.

mod buffers;
mod faults;
mod setup;
mod waiting;

use std::time::Duration;

use urxe::{Completion, Connection, Options};

const TIMEOUT: Duration = Duration::from_secs(30);

fn pair() -> (Connection, Connection) {
    urxe::pair().unwrap()
}

fn pair_with(options: Options) -> (Connection, Connection) {
    Connection::pair(pair().0.context(), options).unwrap()
}

#[track_caller]
fn next(connection: &mut Connection) -> Completion {
    connection.wait(TIMEOUT).unwrap()
}
