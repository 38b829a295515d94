//! A client with one request under way at a time.

use std::io;
use std::net::SocketAddr;

use urxe::{Access, Buffer, Connection, Context, Options, Region};

use super::message::{self, MAX_VALUE, Request, VERSION};

pub struct Client {
    connection: Connection,
    /// The server reads and writes values here.
    value: Buffer,
    region: Region,
}

impl Client {
    pub async fn connect(context: &Context, server: SocketAddr) -> io::Result<Self> {
        let connection = Connection::connect_to_async(context, server, VERSION, Options::default()).await?;
        let value = Buffer::new(MAX_VALUE)?;
        let region = connection.expose(&value, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        Ok(Self { connection, value, region })
    }

    pub async fn put(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.value.write(0, value)?;
        self.call(true, key, value.len()).await.map(drop)
    }

    pub async fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(len) = self.call(false, key, 0).await? else { return Ok(None) };
        let mut value = vec![0; len.min(MAX_VALUE)];
        self.value.read(0, &mut value)?;
        Ok(Some(value))
    }

    async fn call(&mut self, is_put: bool, key: &str, len: usize) -> io::Result<Option<usize>> {
        let request = Request { is_put, value: self.region.at(0), len: len as u32, key: key.into() };
        let reply = self.connection.recv(vec![0; 4])?;
        let sent = self.connection.send(request.to_bytes())?;
        self.connection.completion_of(sent).await?.bytes()?;
        Ok(message::parse_reply(self.connection.completion_of(reply).await?.bytes()?))
    }
}
