//! The demo's server, which checks every byte that it receives.

use std::io::stdin;

use anyhow::{Result, ensure};
use urxe::{Access, Buffer, Config, Connection, Context, Options};

use super::{COMPLETIONS, LARGEST, SIZES, TIMEOUT, Transfer, finish};

const RECEIVES: u32 = 1024;

pub fn main() -> Result<()> {
    let options = Options::default().recv_depth(RECEIVES).cq_entries(RECEIVES);
    let mut connection = Connection::new(&Context::open(&Config::from_env()?)?, options)?;
    // The client writes the first half and reads the second.
    let memory = Buffer::new(2 * LARGEST)?;
    memory.write(LARGEST, &Transfer::Read.bytes(LARGEST))?;
    let region = connection.expose(&memory, Access::REMOTE_WRITE | Access::REMOTE_READ)?;

    let mut line = String::new();
    stdin().read_line(&mut line)?;
    connection.connect(line.parse()?)?;
    println!("{} {}", connection.endpoint(), region.at(0).rkey.0);

    echo_sends(&mut connection)?;
    check_writes(&mut connection, &memory)?;
    count_messages(&mut connection)
}

fn echo_sends(connection: &mut Connection) -> Result<()> {
    for size in SIZES {
        let message = connection.recv(vec![0; LARGEST])?;
        let bytes = finish(connection, message)?;
        Transfer::Send.check(&bytes, &Transfer::Send.bytes(size))?;
        connection.send(bytes)?;
    }
    Ok(())
}

fn check_writes(connection: &mut Connection, memory: &Buffer) -> Result<()> {
    for size in SIZES {
        let notice = connection.recv(Vec::new())?;
        finish(connection, notice)?;
        // Past the write's end, nothing may have changed.
        let (mut found, mut expected) = (vec![0; LARGEST], Transfer::Write.bytes(size));
        expected.resize(LARGEST, 0);
        memory.read(0, &mut found)?;
        Transfer::Write.check(&found, &expected)?;
        memory.write(0, &vec![0; size])?;
        connection.send([])?;
    }
    connection.wait(TIMEOUT)?.bytes()?;
    Ok(())
}

fn count_messages(connection: &mut Connection) -> Result<()> {
    for _ in 0..RECEIVES {
        connection.recv(vec![0; 8])?;
    }
    for number in 0..COMPLETIONS {
        let completion = connection.wait(TIMEOUT)?;
        let bytes = completion.bytes()?;
        ensure!(bytes == number.to_be_bytes(), "message {number} has the bytes {bytes:02x?}");
        connection.recv(completion.buffer)?;
    }
    Ok(())
}
