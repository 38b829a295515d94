//! `urxe demo`: a client and a server, each a process, move data and check every byte.

mod client;
mod server;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use urxe::Connection;

use crate::options::DeviceOptions;

/// Empty, tiny, just past a packet, and many packets.
const SIZES: [usize; 6] = [0, 1, 256, 4097, 65_536, LARGEST];
const LARGEST: usize = 1 << 20;
const COMPLETIONS: u64 = 100_000;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Silences the warning about a full CQ, since the demo fills its CQ on purpose.
const LOG: &str = "rxe_core::queue::cq=error";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, hide = true)]
    role: Option<Role>,

    #[command(flatten)]
    device: DeviceOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    Client,
    Server,
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.role {
        Some(Role::Client) => client::main()?,
        Some(Role::Server) => server::main().context("server")?,
        None => {
            // Re-execute, so that the options reach both processes through the environment, as for any
            // program.
            let mut client = in_role("client")?;
            if env::var_os("URXE_LOG").is_none_or(|filter| filter.is_empty()) {
                client.env("URXE_LOG", LOG);
            }
            let settings = args.device.settings()?;
            return Err(client.envs(settings.variables).exec()).context("cannot start the client");
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn in_role(role: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe().context("cannot find the urxe executable")?);
    command.args(["demo", "--role", role]);
    Ok(command)
}

/// The three ways to move data. Each has its own byte pattern, so that leftovers from one cannot make another
/// pass.
#[derive(Clone, Copy, Debug)]
enum Transfer {
    Send,
    Write,
    Read,
}

impl Transfer {
    fn bytes(self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(self as u64).fill(&mut bytes);
        bytes
    }

    fn check(self, found: &[u8], expected: &[u8]) -> Result<()> {
        let len = expected.len();
        ensure!(found.len() == len, "a {self:?} of {len} bytes brought {}", found.len());
        if let Some(at) = found.iter().zip(expected).position(|(found, expected)| found != expected) {
            bail!("a {self:?} of {len} bytes has {:#04x} at {at}, not {:#04x}", found[at], expected[at]);
        }
        Ok(())
    }
}

/// Waits until every posted request has succeeded, and returns the bytes of request `id`.
fn finish(connection: &mut Connection, id: u64) -> Result<Vec<u8>> {
    let mut wanted = Vec::new();
    while connection.outstanding() > 0 {
        let completion = connection.wait(TIMEOUT)?;
        let bytes = completion.bytes()?;
        if completion.id == id {
            wanted = bytes.into();
        }
    }
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_is_found_and_placed() {
        let mut bytes = Transfer::Send.bytes(4097);
        let expected = bytes.clone();
        Transfer::Send.check(&bytes, &expected).unwrap();
        Transfer::Send.check(&bytes[1..], &expected).unwrap_err();
        Transfer::Send.check(&Transfer::Read.bytes(4097), &expected).unwrap_err();
        bytes[4096] ^= 1;
        assert!(Transfer::Send.check(&bytes, &expected).unwrap_err().to_string().contains(" at 4096,"));
    }
}
