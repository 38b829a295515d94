//! The options of the device, which reach a program as `URXE_*` variables.

use std::ffi::OsString;

/// Options shared by every subcommand that starts a device.
///
/// The device parses the values, so an option and its variable cannot disagree on what is valid.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// Put a device on this network interface instead of loopback; may be repeated [env: URXE_NETDEV]
    #[arg(long, value_name = "NAME")]
    pub netdev: Vec<String>,

    /// Use this UDP port instead of 4791; peers must use the same [env: URXE_UDP_PORT]
    #[arg(long, value_name = "N")]
    pub udp_port: Option<String>,

    /// The I/O back end; auto takes io_uring where it is allowed [env: URXE_IO]
    #[arg(long, value_name = "auto|uring|sockets")]
    pub io: Option<String>,

    /// Survive access to registered memory that was unmapped since; slower [env: URXE_GUARD_MEMORY]
    #[arg(long)]
    pub guard_memory: bool,

    /// What to log on standard error, such as debug or warn,rxe_core=trace [env: URXE_LOG]
    #[arg(long, value_name = "FILTER")]
    pub log: Option<String>,
}

impl DeviceOptions {
    /// The variables for the options that were given. The others keep what the environment has.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        [
            ("URXE_NETDEV", (!self.netdev.is_empty()).then(|| self.netdev.join(","))),
            ("URXE_UDP_PORT", self.udp_port.clone()),
            ("URXE_IO", self.io.clone()),
            ("URXE_GUARD_MEMORY", self.guard_memory.then(|| "1".to_owned())),
            ("URXE_LOG", self.log.clone()),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?.into())))
        .collect()
    }

    /// All the variables that give a program the device.
    pub fn environment(&self) -> anyhow::Result<Vec<(&'static str, OsString)>> {
        let mut variables = self.variables();
        variables.push(("LD_PRELOAD", crate::library::preload_list()?));
        Ok(variables)
    }
}
