//! Gives each process of a run its own random stream, which the run's seed reproduces.
//!
//! A stream depends on the seed, on the process's signature (its command and device), and on how many
//! processes with that signature came before. Process ids differ between runs, so each opening of a device
//! appends its signature to a file that the run shares, and counts the equal ones before it.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::observe::stat::command_line;

/// The environment variable that names the shared file.
pub const VARIABLE: &str = "URXE_STREAMS";

/// Returns the seed for this opening of `device`.
pub(crate) fn draw(file: &Path, seed: u64, device: &str) -> u64 {
    let signature = signature(&command_line(), device);
    // A daemon may outlive the file. Its stream still differs from those of other programs.
    let earlier = sign(file, signature).unwrap_or(0);
    [signature, earlier].into_iter().fold(seed, mix)
}

fn mix(state: u64, word: u64) -> u64 {
    fastrand::Rng::with_seed(fastrand::Rng::with_seed(state).u64(..) ^ word).u64(..)
}

/// Hashes the command and the device. Arguments distinguish a server from its client, whichever starts first.
/// Those with a digit or a slash are blanked, since ports, ids and temporary paths change between runs.
fn signature(command: &[String], device: &str) -> u64 {
    let program = command.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let varies = |word: &str| word.contains(|c: char| c == '/' || c.is_ascii_digit());
    let arguments = command.iter().skip(1).map(|word| if varies(word) { "" } else { word });
    let bytes = [device, program].into_iter().chain(arguments).flat_map(|word| word.bytes().chain([0]));
    bytes.map(u64::from).fold(0, mix)
}

/// Adds `signature` to the file, and returns how often it was there before.
fn sign(path: &Path, signature: u64) -> io::Result<u64> {
    let (mut file, own) = (File::options().read(true).append(true).open(path)?, signature.to_ne_bytes());
    // An append is atomic, so no lock is needed.
    file.write_all(&own)?;
    let mut earlier = vec![0; (file.stream_position()? as usize).saturating_sub(own.len())];
    file.read_exact_at(&mut earlier, 0)?;
    Ok(earlier.as_chunks().0.iter().filter(|&&other| other == own).count() as u64)
}

#[test]
fn a_signature_ignores_only_what_changes_between_runs() {
    let of = |line: &str| signature(&Vec::from_iter(line.split(' ').map(String::from)), "rxe0");
    assert_eq!(of("/tmp/a/test client -p 4711 /tmp/x"), of("./test client -p 4712 /tmp/y"));
    assert_ne!(of("test client"), of("test server"));
    assert_ne!(of("test"), of("test 127.0.0.1"));
    assert_ne!(of("test1"), of("test2"));
}
