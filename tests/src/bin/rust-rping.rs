//! `rust-rping server|client ADDRESS`: either end of `rping`, on the Rust API, as a peer for the C program.
//!
//! The client sends the place of a message, which the server reads, and then a place that the server writes
//! it back to. The server answers each with a message whose content is ignored.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use urxe::{Access, Buffer, Completion, Config, Connection, Context, Listener, Options, RemoteAddress};

const PORT: u16 = 7174;
const ROUNDS: u8 = 20;
const SIZE: usize = 9001;
/// A remote address and a length.
const MESSAGE: usize = 16;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let [_, role, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give server or client, and the server's address".into());
    };
    let (context, address) = (Context::open(&Config::from_env()?)?, SocketAddr::new(address.parse()?, PORT));
    if role == "server" { serve(&context, address) } else { ping(&context, address) }
}

fn finish(connection: &Connection, id: u64) -> Result<Completion> {
    Ok(connection.wait_for(id, Duration::MAX)?)
}

fn serve(context: &Context, address: SocketAddr) -> Result<()> {
    let listener = Listener::bind(context, address, Options::default())?;
    eprintln!("listening on {address}");
    let mut connection = listener.wait(Duration::MAX)?.accept(b"")?;
    let (mut ping, mut rounds) = (None, 0);
    loop {
        let received = connection.recv(vec![0; MESSAGE])?;
        let received = finish(&connection, received)?;
        if received.disconnected {
            break;
        }
        let (place, len) = received.bytes()?.split_first_chunk().ok_or("the message is short")?;
        let (place, len) = (RemoteAddress::from_bytes(*place), u32::from_be_bytes(len.try_into()?));
        let is_read = ping.is_none();
        let moved = match ping.take() {
            None => connection.read(place, vec![0; len as usize])?,
            Some(ping) => connection.write(place, ping)?,
        };
        let answer = connection.send([0; MESSAGE])?;
        let (moved, answer) = (finish(&connection, moved)?, finish(&connection, answer)?);
        if moved.disconnected {
            break;
        }
        (ping, rounds) = (is_read.then_some(moved.bytes()?.to_vec()), rounds + u32::from(!is_read));
        if !answer.disconnected {
            answer.bytes()?;
        }
    }
    eprintln!("the client has gone, after {rounds} rounds");
    Ok(())
}

fn ping(context: &Context, server: SocketAddr) -> Result<()> {
    let mut connection = Connection::connect_to(context, server, b"", Options::default())?;
    let memory = Buffer::new(2 * SIZE)?;
    let region = connection.expose(&memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    for round in 0..ROUNDS {
        // The C server prints the message as a C string, hence the final zero.
        let ping: Vec<u8> = (b'A'..=b'z').cycle().skip(round.into()).take(SIZE - 1).chain([0]).collect();
        memory.write(0, &ping)?;
        for place in [region.at(0), region.at(SIZE as u64)] {
            let answer = connection.recv(vec![0; MESSAGE])?;
            let sent = connection.send([&place.to_bytes()[..], &(SIZE as u32).to_be_bytes()].concat())?;
            finish(&connection, sent)?.bytes()?;
            finish(&connection, answer)?.bytes()?;
        }
        let mut pong = vec![0; SIZE];
        memory.read(SIZE, &mut pong)?;
        if pong != ping {
            return Err(format!("round {round} came back changed").into());
        }
    }
    eprintln!("{ROUNDS} rounds verified");
    Ok(())
}
