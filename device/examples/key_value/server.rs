//! One task for each client, which ends when the client leaves in any way.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};

use urxe::{Connection, Listener};

use super::message::{self, MAX_REQUEST, Request, VERSION};

/// Each session holds a clone.
pub type Store = Arc<Mutex<HashMap<Vec<u8>, Vec<u8>>>>;

pub async fn serve(listener: Listener, store: Store) {
    loop {
        match listener.request().await {
            Ok(request) => drop(tokio::spawn(session(request, store.clone()))),
            Err(error) => eprintln!("a client was turned away: {error}"),
        }
    }
}

async fn session(request: urxe::Request, store: Store) {
    let client = request.peer_address();
    if let Err(error) = converse(request, &store).await {
        eprintln!("{client}: {error}");
    }
}

async fn converse(request: urxe::Request, store: &Store) -> io::Result<()> {
    if !request.private_data().starts_with(VERSION) {
        return Ok(request.reject(VERSION)?);
    }
    let mut connection = request.accept_async(b"").await?;
    let mut next = connection.recv(vec![0; MAX_REQUEST])?;
    loop {
        let received = connection.completion_of(next).await?;
        if received.disconnected {
            return Ok(());
        }
        let request = Request::parse(received.bytes()?).ok_or(ErrorKind::InvalidData)?;
        // Before the reply, so that the client's next request need not wait for it.
        next = connection.recv(received.buffer)?;
        let len = execute(&mut connection, request, store).await?;
        let reply = connection.send(message::reply(len))?;
        match connection.completion_of(reply).await? {
            sent if sent.disconnected => return Ok(()),
            sent => sent.bytes()?,
        };
    }
}

/// Returns the value's length.
async fn execute(connection: &mut Connection, request: Request, store: &Store) -> io::Result<Option<usize>> {
    if request.is_put {
        let read = connection.read(request.value, vec![0; request.len as usize])?;
        let read = connection.completion_of(read).await?;
        let len = read.bytes()?.len();
        store.lock().unwrap().insert(request.key, read.buffer);
        return Ok(Some(len));
    }
    let Some(value) = store.lock().unwrap().get(&request.key).cloned() else { return Ok(None) };
    let write = connection.write(request.value, value)?;
    Ok(Some(connection.completion_of(write).await?.bytes()?.len()))
}
