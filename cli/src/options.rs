//! The options of the device, which reach a program as `URXE_*` variables.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use urxe::Config;
use urxe_runtime::{streams, variables};

/// Options shared by every subcommand that starts a device.
///
/// The device parses the values, so an option and its variable cannot disagree on what is valid.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// Put a device on this network interface instead of loopback (auto: that of the default route); may be repeated [env: URXE_NETDEV]
    #[arg(long, value_name = "NAME")]
    pub netdev: Vec<String>,

    /// Have N default devices, at 127.0.0.1, 127.0.0.2 and so on [env: URXE_DEVICES]
    #[arg(long, value_name = "N")]
    pub devices: Option<String>,

    /// Name the devices in order, instead of rxe0, rxe1 and so on; may be repeated [env: URXE_NAME]
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub name: Vec<String>,

    /// Make GID 0 the IPv4 address, so that a program that always takes index 0 can cross a router [env: URXE_IPV4_GID0]
    #[arg(long)]
    pub ipv4_gid0: bool,

    /// With infiniband, ports have LIDs, for programs that connect by those alone, on one host or in one IPv4 subnet [env: URXE_LINK_LAYER]
    #[arg(long, value_name = "ethernet|infiniband")]
    pub link_layer: Option<String>,

    /// Use this UDP port instead of 4791; peers must use the same. With auto a free one keeps this job apart from others [env: URXE_UDP_PORT]
    #[arg(long, value_name = "N|auto")]
    pub udp_port: Option<String>,

    /// The I/O back end; auto, the default, takes io_uring where it is allowed [env: URXE_IO]
    #[arg(long, value_name = "auto|uring|sockets")]
    pub io: Option<String>,

    /// Send each packet by itself, for NICs that give all segments of a GSO send one IPv4 identification; slower [env: URXE_NO_GSO]
    #[arg(long)]
    pub no_gso: bool,

    /// Have the kernel do each copy, so that no unmapping or mprotect of registered memory can crash the program; slower [env: URXE_GUARD_MEMORY]
    #[arg(long)]
    pub guard_memory: bool,

    /// Be as unforgiving as hardware, and report misuse [env: URXE_STRICT]
    #[arg(long)]
    pub strict: bool,

    /// Use every freedom of timing and order that the verbs allow, to provoke races; implies --strict, and --seed repeats it [env: URXE_WORST_CASE]
    #[arg(long)]
    pub worst_case: bool,

    /// Inject faults, such as loss=1%,drop=ack:3; may be repeated [env: URXE_FAULT]
    ///
    /// loss=1%, duplicate=1%, reorder=1%, corrupt=1%: happens to each packet with that chance
    /// delay=5ms, delay=1ms-5ms: holds every packet back
    /// drop=ack:3, drop=send:1-4: drops those packets of a kind
    /// direction=out|in|both: whether the above act on packets sent (the default) or received
    /// fail-qp=100, fail-qp=2:100: each QP, or the second one made, fails after 100 send requests
    /// cut=500ms@2s, cut=1s@100packets: takes the link down for a while
    /// event=port-error@2s: raises that, port-active, gid-change or device-fatal
    /// remove@2s, plug@3s: takes the device away, as a hot unplug does; brings it back
    /// device=rxe1, peer=127.0.0.2: limits every other fault to that device, or to traffic with that address
    #[arg(long, value_name = "SPEC", verbatim_doc_comment)]
    pub fault: Vec<String>,

    /// Repeat the faults and the worst case of the run that printed this seed [env: URXE_SEED]
    #[arg(long, value_name = "N")]
    pub seed: Option<String>,

    /// Record every packet in this file, for Wireshark; processes may share it [env: URXE_PCAP]
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<OsString>,

    /// Keep the last N events for urxe trace; 16384 with --strict or a verdict option, and else 0 [env: URXE_HISTORY]
    #[arg(long, value_name = "N")]
    pub history: Option<String>,

    /// What to log on standard error: error, warn (the default), info, debug or trace, also by module as in warn,rxe_core=trace [env: URXE_LOG]
    #[arg(long, value_name = "FILTER")]
    pub log: Option<String>,
}

/// Rejects an empty name: `URXE_NAME` skips those, so the next name would go to the wrong device.
fn name(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.into()).ok_or("give a name such as mlx5_0")
}

impl DeviceOptions {
    /// The variables for the options that were given. The others keep what the environment has.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        [
            ("URXE_NETDEV", (!self.netdev.is_empty()).then(|| self.netdev.join(","))),
            ("URXE_DEVICES", self.devices.clone()),
            ("URXE_NAME", (!self.name.is_empty()).then(|| self.name.join(","))),
            ("URXE_IPV4_GID0", self.ipv4_gid0.then(|| "1".to_owned())),
            ("URXE_LINK_LAYER", self.link_layer.clone()),
            ("URXE_UDP_PORT", self.udp_port.clone()),
            ("URXE_IO", self.io.clone()),
            ("URXE_NO_GSO", self.no_gso.then(|| "1".to_owned())),
            ("URXE_GUARD_MEMORY", self.guard_memory.then(|| "1".to_owned())),
            ("URXE_STRICT", self.strict.then(|| "1".to_owned())),
            ("URXE_WORST_CASE", self.worst_case.then(|| "1".to_owned())),
            ("URXE_FAULT", (!self.fault.is_empty()).then(|| self.fault.join(","))),
            ("URXE_SEED", self.seed.clone()),
            ("URXE_HISTORY", self.history.clone()),
            ("URXE_LOG", self.log.clone()),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?.into())))
        .chain(self.pcap.clone().map(|file| ("URXE_PCAP", file)))
        .collect()
    }

    /// Returns the validated configuration that a program would see.
    pub fn config(&self) -> anyhow::Result<Config> {
        Ok(self.parse()?.with_a_port()?)
    }

    /// Like [`Self::config`], but leaves the UDP port 0 if it is yet to be chosen.
    fn parse(&self) -> anyhow::Result<Config> {
        let given: HashMap<_, _> = self.variables().into_iter().collect();
        let get = |name: &str| given.get(name).cloned().or_else(|| env::var_os(name));
        urxe_runtime::observe::log::check(&get("URXE_LOG").unwrap_or_default().to_string_lossy())
            .map_err(anyhow::Error::msg)?;
        Ok(Config::from_variables(get)?)
    }

    /// All the variables that give a program the device.
    pub fn environment(&self) -> anyhow::Result<Settings> {
        let mut settings = self.settings()?;
        settings.set("LD_PRELOAD", crate::library::preload_list()?);
        Ok(settings)
    }

    /// Returns the validated device settings for one run. Prints the seed if there are faults or the worst
    /// case is on.
    pub fn settings(&self) -> anyhow::Result<Settings> {
        let config = self.parse()?;
        let mut settings = Settings { variables: self.variables(), seed: None, streams: None };
        let unknown = variables::unknown_in_environment();
        if !unknown.is_empty() {
            unknown.iter().for_each(|unknown| eprintln!("urxe: {unknown}"));
            settings.set(variables::NAMED, variables::named_with(&unknown));
        }
        if config.udp_port == 0 {
            settings.set("URXE_UDP_PORT", config.with_a_port()?.udp_port.to_string());
        }
        if let Some(file) = &config.pcap {
            urxe_runtime::observe::pcap::prepare(file, self.pcap.is_some())?;
            // The program may change its directory.
            settings.set("URXE_PCAP", std::path::absolute(file)?);
        }
        let faults = (!config.fault.is_empty()).then(|| format!("injecting {}", config.fault));
        let chances: Vec<_> =
            config.worst_case.then(|| "doing the worst".into()).into_iter().chain(faults).collect();
        if chances.is_empty() {
            return Ok(settings);
        }
        let seed = config.seed.unwrap_or_else(draw_seed);
        eprintln!("urxe: {}; repeat with --seed {seed}", chances.join(" and "));
        settings.seed = Some(seed);
        settings.set("URXE_SEED", seed.to_string());
        // A nested run that inherits its seed keeps using the outer run's stream file.
        if self.seed.is_some() || config.seed.is_none() || env::var_os(streams::VARIABLE).is_none() {
            settings.streams = crate::streams::new_file()
                .inspect_err(|error| eprintln!("urxe: all processes will draw alike: {error}; set TMPDIR"))
                .ok();
            settings.set(streams::VARIABLE, settings.streams.clone().unwrap_or_default());
        }
        Ok(settings)
    }
}

/// Draws only 32 bits, so that the seed is short enough to type.
pub fn draw_seed() -> u64 {
    fastrand::u32(..).into()
}

/// The environment that the options produce for one run.
pub struct Settings {
    pub variables: Vec<(&'static str, OsString)>,
    pub seed: Option<u64>,
    /// The run's stream file. Whoever waits for the run to end must remove it.
    pub streams: Option<PathBuf>,
}

impl Settings {
    fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.retain(|&(old, _)| old != name);
        self.variables.push((name, value.into()));
    }
}
