//! One process reads another's memory: `cargo run --example two_processes`.
//!
//! They swap endpoints over a pipe. Between two machines, set `URXE_NETDEV` and use a TCP stream.

#![allow(clippy::print_stdout)]

use std::env;
use std::error::Error;
use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Command, Stdio};
use std::time::Duration;

use urxe::verbs::Rkey;
use urxe::{Access, Buffer, Config, Connection, Context, Options, RemoteAddress};

const GREETING: &[u8] = b"hello from the other process";
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::from_env()?;
    // Any port will do if both ends agree, and kernel rxe may hold the usual one.
    config.udp_port = 14791;
    let connection = Connection::new(&Context::open(&config)?, Options::default())?;
    if env::args().any(|argument| argument == "--serve") { serve(connection) } else { fetch(connection) }
}

fn serve(mut connection: Connection) -> Result<(), Box<dyn Error>> {
    let memory = Buffer::new(GREETING.len())?;
    memory.write(0, GREETING)?;
    let region = connection.expose(&memory, Access::REMOTE_READ)?;
    connection.recv(Vec::new())?;

    connection.connect(stdin().lines().next().ok_or("the client is gone")??.parse()?)?;
    println!("{}\n{}", connection.endpoint(), region.at(0).rkey.0);

    // The device serves the read by itself. All that this program sees is the goodbye.
    connection.wait(TIMEOUT)?.bytes()?;
    Ok(())
}

fn fetch(mut connection: Connection) -> Result<(), Box<dyn Error>> {
    let mut server = Command::new(env::current_exe()?)
        .arg("--serve")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    writeln!(server.stdin.take().expect("a pipe"), "{}", connection.endpoint())?;
    let mut lines = BufReader::new(server.stdout.take().expect("a pipe")).lines();
    let mut line = || lines.next().unwrap_or(Err(std::io::ErrorKind::UnexpectedEof.into()));
    connection.connect(line()?.parse()?)?;
    let greeting = RemoteAddress { addr: 0, rkey: Rkey(line()?.parse()?) };

    connection.read(greeting, vec![0; GREETING.len()])?;
    let read = connection.wait(TIMEOUT)?;
    assert_eq!(read.bytes()?, GREETING);
    println!("read {:?}", str::from_utf8(read.bytes()?)?);

    connection.send([])?;
    connection.wait(TIMEOUT)?.bytes()?;
    assert!(server.wait()?.success());
    Ok(())
}
