//! Recording packets in a file that many processes share.
//!
//! Each record is one append, so records never mix. A sender writes its record before the packet
//! leaves; a receiver that finds it there adds none, and so a packet appears once.

mod record;
mod sent;

use std::borrow::Cow;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use record::FILE_HEADER;
use rxe_core::fault::{Direction, Parcel};
use rxe_core::wire::{Envelope, icrc};
use sent::Sent;
use urxe_net::Private;

use crate::{Error, Result};

pub struct Capture {
    /// Holds a shared `flock` while it is open. `None` once a write has failed.
    file: Option<Private<File>>,
    path: PathBuf,
    udp_port: u16,
    sent: Sent,
    record: Vec<u8>,
}

/// Checks that devices can record in `path`. With `afresh`, empties it unless a device is recording there.
pub fn prepare(path: &Path, afresh: bool) -> Result<()> {
    open(path, afresh).map(drop)
}

fn open(path: &Path, afresh: bool) -> Result<Private<File>> {
    let mut options = OpenOptions::new();
    // Only the owner may read the file, since packets carry the program's data and memory keys.
    options.read(true).append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK);
    let opened = Private::open(|| options.open(path)).and_then(|file| join(&file, afresh).map(|()| file));
    opened.map_err(|error| {
        let reason = format!(
            "cannot record packets in {path:?}: {error}; give {} another file",
            urxe_net::Setting::Pcap
        );
        Error::new(error.raw_os_error().unwrap_or(libc::EINVAL), reason)
    })
}

fn join(mut file: &File, afresh: bool) -> io::Result<()> {
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if file.try_lock().is_ok() && (file.metadata()?.len() == 0 || afresh && is_ours(file)) {
        file.set_len(0)?;
        file.write_all(&FILE_HEADER)?;
    }
    // Blocks while another process holds the exclusive lock to write the header.
    file.lock_shared()?;
    if is_ours(file) { Ok(()) } else { Err(io::Error::other("it holds something that urxe did not record")) }
}

fn is_ours(file: &File) -> bool {
    let mut header = [0; FILE_HEADER.len()];
    file.read_exact_at(&mut header, 0).is_ok() && header == FILE_HEADER
}

impl Capture {
    pub fn open(path: &Path, udp_port: u16) -> Result<Self> {
        let file = open(path, false)?;
        let len = file.metadata().map_or(0, |metadata| metadata.len());
        Ok(Self { file: Some(file), path: path.into(), udp_port, sent: Sent::after(len), record: Vec::new() })
    }

    pub fn sent(&mut self, parcel: &Parcel<&[u8]>) {
        self.write(Direction::Out, &self.readdress(parcel).borrowed(), parcel.identification);
    }

    pub fn received(&mut self, parcel: &Parcel<&[u8]>) {
        let Some(file) = self.file.as_deref() else { return };
        let parcel = self.readdress(parcel);
        let parcel = &parcel.borrowed();
        if !self.sent.contains(file, parcel.bytes) {
            // A UDP socket does not report the IP identification, but it can be recovered from the ICRC.
            let identification = icrc::check(&parcel.envelope, parcel.identification, parcel.bytes);
            self.write(Direction::In, parcel, identification.unwrap_or(parcel.identification));
        }
    }

    /// Rewrites the destination port to the RoCEv2 port, by which dissectors recognise the protocol. (Within
    /// a host, packets go to the receiving process's own port.) The ICRC is adjusted so that it stays valid,
    /// or stays wrong.
    fn readdress<'a>(&self, parcel: &Parcel<&'a [u8]>) -> Parcel<Cow<'a, [u8]>> {
        let envelope = Envelope { destination_port: self.udp_port, ..parcel.envelope };
        let mut bytes = Cow::from(parcel.bytes);
        if envelope != parcel.envelope {
            icrc::reseal(&parcel.envelope, &envelope, bytes.to_mut());
        }
        Parcel::new(envelope, parcel.identification, parcel.sender, bytes)
    }

    fn write(&mut self, direction: Direction, parcel: &Parcel<&[u8]>, identification: u16) {
        let Some(mut file) = self.file.as_deref() else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        record::build(&mut self.record, now, direction, &parcel.envelope, identification, parcel.bytes);
        if let Err(error) = file.write_all(&self.record) {
            tracing::warn!("the capture in {:?} ends here: {error}", self.path);
            self.file = None;
        }
    }
}

#[test]
fn a_capture_of_any_release_is_added_to() {
    // Nanosecond pcap 2.4, with a snap length of 256 KiB and Linux's cooked link header. Then an empty record.
    let header = b"\x4d\x3c\xb2\xa1\x02\0\x04\0\0\0\0\0\0\0\0\0\0\0\x04\0\x71\0\0\0";
    let (file, before) = (tempfile::NamedTempFile::new().unwrap(), [&header[..], &[0; 16]].concat());
    std::fs::write(&file, &before).unwrap();
    let address = std::net::Ipv4Addr::LOCALHOST.into();
    let envelope =
        Envelope { route: rxe_core::Route::new(address, address), source_port: 1, destination_port: 4791 };
    Capture::open(file.path(), 4791).unwrap().sent(&Parcel::new(
        envelope,
        0,
        rxe_core::Qpn::default(),
        &[7; 16][..],
    ));
    let after = std::fs::read(&file).unwrap();
    assert!(after.starts_with(&before) && after.ends_with(&[7; 16]));
}
