//! The top level of the crate, as a user has it. Each test has a device on a UDP port of its own.

mod buffers;
mod chains;
mod errors;
mod faults;
mod key_value;
mod listening;
mod setup;
mod sharing;
mod waiting;

use std::thread;
use std::time::{Duration, Instant};

use urxe::{Completion, Config, Connection, Context, Listener, Options};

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

fn device() -> Context {
    device_on(0)
}

/// Opens a device on `udp_port`. Two devices on one port treat each other as separate processes.
fn device_on(udp_port: u16) -> Context {
    let mut config = Config::default();
    config.udp_port = udp_port;
    Context::open(&config).unwrap()
}

fn listen(context: &Context, options: Options) -> Listener {
    Listener::bind(context, "127.0.0.1:0".parse().unwrap(), options).unwrap()
}

/// A client and a server, each on its own device.
fn connected(options: Options) -> (Connection, Connection) {
    let server = device();
    let (client, listener) = (device_on(server.udp_port()), listen(&server, options));
    let address = listener.local_address();
    let client = thread::spawn(move || Connection::connect_to(&client, address, b"", options).unwrap());
    let server = listener.wait(TIMEOUT).unwrap().accept(b"").unwrap();
    (client.join().unwrap(), server)
}

fn inject(context: &Context, spec: &str) {
    context.set_faults(&spec.parse().unwrap()).unwrap();
}

/// Runs `test` on a runtime of two threads. A lost wake-up fails it, even if the timeout's wake-up then finds
/// it done.
fn on_tokio<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let start = Instant::now();
    let outcome = runtime.block_on(async { tokio::time::timeout(TIMEOUT, test).await });
    outcome.ok().filter(|_| start.elapsed() < TIMEOUT).expect("the test hung")
}

#[track_caller]
fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT);
        thread::sleep(Duration::from_millis(1));
    }
}
