//! An echo server and its client as tokio tasks: `cargo run --example async_echo --features tokio`.

#![allow(clippy::print_stdout)]

use urxe::{CompletionKind, Connection, Result};

fn main() -> std::io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (mut client, server) = urxe::pair()?;
        let server = tokio::spawn(echo(server));
        for word in ["one", "two", "three"] {
            client.recv(vec![0; 64])?;
            client.send(word)?;
            let answer = next_message(&mut client).await?;
            assert_eq!(answer, word.as_bytes());
            println!("{word} came back");
        }
        client.send([])?;
        Ok(server.await??)
    })
}

/// Sends each message back, until an empty one.
async fn echo(mut connection: Connection) -> Result<()> {
    loop {
        connection.recv(vec![0; 64])?;
        match next_message(&mut connection).await? {
            message if message.is_empty() => return Ok(()),
            message => connection.send(message)?,
        };
    }
}

/// Sends complete on the same queue, and are only checked.
async fn next_message(connection: &mut Connection) -> Result<Vec<u8>> {
    loop {
        let completion = connection.completion().await?;
        let bytes = completion.bytes()?;
        if completion.kind == CompletionKind::Receive {
            return Ok(bytes.into());
        }
    }
}
