//! What the client and the server send each other.

use urxe::RemoteAddress;

/// The private data of a client that speaks this protocol.
pub const VERSION: &[u8] = b"kv1";
pub const MAX_REQUEST: usize = 256;
pub const MAX_VALUE: usize = 1 << 20;

pub struct Request {
    pub is_put: bool,
    /// Where the client has the value, or wants it.
    pub value: RemoteAddress,
    pub len: u32,
    pub key: Vec<u8>,
}

impl Request {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[self.is_put.into()][..], &self.value.to_bytes(), &self.len.to_be_bytes(), &self.key].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&is_put, bytes) = bytes.split_first()?;
        let (&value, bytes) = bytes.split_first_chunk()?;
        let (&len, key) = bytes.split_first_chunk()?;
        let (value, len) = (RemoteAddress::from_bytes(value), u32::from_be_bytes(len));
        (len as usize <= MAX_VALUE).then(|| Self { is_put: is_put != 0, value, len, key: key.into() })
    }
}

/// A reply is the value's length, or empty if there is no such key.
pub fn reply(len: Option<usize>) -> Vec<u8> {
    len.map_or(Vec::new(), |len| (len as u32).to_be_bytes().into())
}

pub fn parse_reply(bytes: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(bytes.try_into().ok()?) as usize)
}
