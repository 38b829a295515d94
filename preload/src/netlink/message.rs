//! Messages of the RDMA device client, with the numbers of `<rdma/rdma_netlink.h>`.

use std::ffi::c_int;

const HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
/// A message's type is its client's number and then its command.
const COMMAND_BITS: u16 = 10;
const DEVICE_CLIENT: u16 = 5;

pub mod command {
    pub const GET: u16 = 1;
    pub const PORT_GET: u16 = 5;
    pub const SYS_GET: u16 = 6;
    pub const RES_GET: u16 = 9;
    pub const RES_QP_GET: u16 = 10;
    pub const RES_CM_ID_GET: u16 = 11;
    pub const RES_CQ_GET: u16 = 12;
    pub const RES_MR_GET: u16 = 13;
    pub const RES_PD_GET: u16 = 14;
    pub const STAT_GET: u16 = 17;
    pub const RES_CTX_GET: u16 = 22;
    pub const RES_SRQ_GET: u16 = 23;
}

/// An attribute's type. The entries of a table have the number after the table's own.
#[derive(Clone, Copy)]
pub enum Attribute {
    DevIndex = 1,
    DevName = 2,
    PortIndex = 3,
    CapFlags = 4,
    FwVersion = 5,
    NodeGuid = 6,
    SysImageGuid = 7,
    Lid = 9,
    SmLid = 10,
    Lmc = 11,
    PortState = 12,
    PortPhysState = 13,
    NodeType = 14,
    SummaryTable = 15,
    SummaryName = 17,
    SummaryCount = 18,
    QpTable = 19,
    LocalQpn = 21,
    RemoteQpn = 22,
    RqPsn = 23,
    SqPsn = 24,
    Type = 26,
    State = 27,
    Pid = 28,
    IdTable = 30,
    PortSpace = 32,
    SourceAddress = 33,
    DestinationAddress = 34,
    CqTable = 35,
    CqEntries = 37,
    Users = 38,
    MrTable = 40,
    MrLength = 45,
    PdTable = 46,
    NetdevIndex = 50,
    NetdevName = 51,
    PdNumber = 60,
    CqNumber = 61,
    MrNumber = 62,
    IdNumber = 63,
    ContextNumber = 64,
    NetnsMode = 66,
    Protocol = 67,
    StatResource = 75,
    CounterTable = 80,
    CounterName = 82,
    CounterValue = 83,
    ContextTable = 86,
    SrqTable = 88,
    SrqNumber = 90,
    CopyOnFork = 93,
}

#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    fn raw(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend(((ATTRIBUTE_HEADER + value.len()) as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn bytes(self, kind: Attribute, value: &[u8]) -> Self {
        self.raw(kind as u16, value)
    }

    pub fn u8(self, kind: Attribute, value: u8) -> Self {
        self.bytes(kind, &[value])
    }

    pub fn u32(self, kind: Attribute, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn u64(self, kind: Attribute, value: u64) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn text(self, kind: Attribute, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn table(self, kind: Attribute, entries: impl IntoIterator<Item = Self>) -> Self {
        let table =
            entries.into_iter().fold(Self::default(), |table, entry| table.raw(kind as u16 + 1, &entry.0));
        self.bytes(kind, &table.0)
    }
}

pub struct Request<'a> {
    pub command: u16,
    flags: c_int,
    sequence: u32,
    port_id: u32,
    header: &'a [u8],
    attributes: &'a [u8],
}

fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl<'a> Request<'a> {
    /// Returns `None` unless `bytes` holds a request to `RDMA_NL_NLDEV`.
    pub fn parse(bytes: &'a [u8], port_id: u32) -> Option<Self> {
        let (header, attributes) = bytes.get(..u32_at(bytes, 0)? as usize)?.split_at_checked(HEADER)?;
        let (kind, flags, sequence) = (u16_at(header, 4)?, u16_at(header, 6)?.into(), u32_at(header, 8)?);
        let command = kind & ((1 << COMMAND_BITS) - 1);
        (kind >> COMMAND_BITS == DEVICE_CLIENT).then_some(Self {
            command,
            flags,
            sequence,
            port_id,
            header,
            attributes,
        })
    }

    pub fn is_dump(&self) -> bool {
        self.flags & libc::NLM_F_DUMP != 0
    }

    /// Returns the value of the first attribute of that type. As in the kernel, the list ends at an impossible length.
    pub fn u32(&self, wanted: Attribute) -> Option<u32> {
        let mut rest = self.attributes;
        loop {
            let (len, kind) = (usize::from(u16_at(rest, 0)?), u16_at(rest, 2)?);
            let value = rest.get(ATTRIBUTE_HEADER..len)?;
            if kind & libc::NLA_TYPE_MASK as u16 == wanted as u16 {
                return u32_at(value, 0);
            }
            rest = rest.get(len.next_multiple_of(4)..)?;
        }
    }

    /// Returns the messages of an answer, with the closing message that the request asks for.
    pub fn reply(&self, answer: Result<Vec<Attributes>, c_int>) -> Vec<Vec<u8>> {
        let status = |errno: c_int| {
            self.message(libc::NLMSG_ERROR, 0, &[&(-errno).to_ne_bytes(), self.header].concat())
        };
        let parts = match answer {
            Ok(parts) => parts,
            Err(errno) => return vec![status(errno)],
        };
        let (flags, end) = match self.is_dump() {
            true => (libc::NLM_F_MULTI, Some(self.message(libc::NLMSG_DONE, libc::NLM_F_MULTI, &[0; 4]))),
            false => (0, (self.flags & libc::NLM_F_ACK != 0).then(|| status(0))),
        };
        let kind = (DEVICE_CLIENT << COMMAND_BITS | self.command).into();
        parts.iter().map(|part| self.message(kind, flags, &part.0)).chain(end).collect()
    }

    fn message(&self, kind: c_int, flags: c_int, payload: &[u8]) -> Vec<u8> {
        let (len, kind, flags) = ((HEADER + payload.len()) as u32, kind as u16, flags as u16);
        let (sequence, port_id) = (self.sequence.to_ne_bytes(), self.port_id.to_ne_bytes());
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence, &port_id, payload]
            .concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The device index in a request whose attributes are these 16-bit words.
    fn device_index(words: &[u16]) -> Option<u32> {
        let mut bytes = ((HEADER + 2 * words.len()) as u32).to_ne_bytes().to_vec();
        bytes.extend((DEVICE_CLIENT << COMMAND_BITS | command::GET).to_ne_bytes());
        bytes.resize(HEADER, 0);
        bytes.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
        Request::parse(&bytes, 0).unwrap().u32(Attribute::DevIndex)
    }

    #[test]
    fn an_attribute_is_found_behind_padding_and_whatever_its_flags() {
        assert_eq!(device_index(&[5, 2, 0, 0, 8, 1, 7, 7]), Some(0x7_0007));
        assert_eq!(device_index(&[8, 1 | libc::NLA_F_NESTED as u16, 7, 7]), Some(0x7_0007));
    }

    #[test]
    fn a_value_is_never_taken_from_outside_its_attribute() {
        assert_eq!(device_index(&[4, 1, 8, 3, 7, 7]), None);
        assert_eq!(device_index(&[12, 1, 7, 7]), None);
        assert_eq!(device_index(&[0, 2, 8, 1, 7, 7]), None);
    }
}
