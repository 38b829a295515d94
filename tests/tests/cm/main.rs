//! The connection manager, under real programs and clients of our own.

/// Makes a test for each named C function. The calling module's `run` runs it.
macro_rules! tests_in_c {
    ($($test:ident,)*) => {$(
        #[test]
        fn $test() {
            run(stringify!($test));
        }
    )*};
}

mod guest;
mod processes;
mod rules;
mod rust_api;
mod tools;

use std::net::IpAddr;
use std::time::Duration;

use urxe_tests::{Host, Link, Process, Program};

/// Below the 69 s after which an unanswered request fails, so that no test passes by a timeout.
const LIMIT: Duration = Duration::from_secs(60);

/// A server's host and a client's, which may be the same.
struct Site {
    hosts: Vec<Host>,
    /// The server's address.
    address: IpAddr,
}

impl Site {
    /// One host with the default device.
    fn one_host() -> Self {
        let host = Host::alone();
        Self { address: host.ipv4().into(), hosts: vec![host] }
    }

    fn two_hosts() -> Self {
        let (server, client) = Link::default().hosts();
        Self { address: server.ipv4().into(), hosts: vec![server, client] }
    }

    fn both() -> [Self; 2] {
        [Self::one_host(), Self::two_hosts()]
    }

    fn on_ipv6(self) -> Self {
        Self { address: self.server().ipv6().into(), ..self }
    }

    /// Installs a client of `tests/clients` on each host.
    fn with(self, client: &str) -> Self {
        self.hosts.iter().for_each(|host| host.compile(client, &["-rdynamic", "-lrdmacm", "-libverbs"]));
        self
    }

    fn server(&self) -> &Host {
        &self.hosts[0]
    }

    fn client(&self) -> &Host {
        &self.hosts[self.hosts.len() - 1]
    }

    /// Replaces `@` in `line` with the server's address, which is also passed as `ADDRESS` in the
    /// environment.
    fn program(&self, host: &Host, line: &str) -> Program {
        let address = self.address.to_string();
        host.urxe(&line.replace('@', &address)).env("ADDRESS", address).limit(LIMIT)
    }

    /// Starts a server, and waits until it listens.
    fn serve(&self, line: &str) -> Process {
        let mut server = self.program(self.server(), line).env("URXE_LOG", "urxe::cm=info").spawn();
        server.wait_for("listening on");
        server
    }

    fn call(&self, line: &str) -> Program {
        self.program(self.client(), line)
    }

    /// Runs a server and its client to their ends, and returns what the client printed.
    #[track_caller]
    fn run(&self, server: &str, client: &str) -> String {
        let server = self.serve(server);
        let output = self.call(client).succeeds();
        server.succeeds();
        output.stdout
    }
}
