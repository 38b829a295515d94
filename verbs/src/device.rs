//! The list of devices.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use urxe::{Config, verbs};

use crate::boundary::{Error, Required, Result};
use crate::handle::Public;
use crate::sys::*;

#[repr(C)]
pub struct Device {
    pub public: Public<ibv_device>,
    /// Vendors' libraries look behind the public part to see whether a device is theirs.
    vendor: [usize; 8],
    pub device: verbs::Device,
}

static CONFIG: OnceLock<Config> = OnceLock::new();

/// Returns true if the ports pose as InfiniBand ports, with LIDs.
#[inline]
pub fn is_infiniband() -> bool {
    CONFIG.get().is_some_and(|config| config.infiniband)
}

pub fn udp_port() -> Option<u16> {
    CONFIG.get().map(|config| config.udp_port)
}

/// Returns the devices that have not been removed, each with its index in [`all`].
pub fn present() -> Result<impl Iterator<Item = (usize, &'static Device)>> {
    Ok(all()?.iter().enumerate().filter(|(_, listed)| !listed.device.is_removed()))
}

/// Returns a null-terminated list for C, and its length. Every list has room for [`all`] devices and the
/// null, so that freeing it needs no stored size.
pub fn c_list<T>(pointers: impl Iterator<Item = *mut T>) -> Result<(*mut *mut T, c_int)> {
    let mut list: Vec<_> = pointers.collect();
    let count = list.len() as c_int;
    list.resize(all()?.len() + 1, ptr::null_mut());
    Ok((Box::into_raw(list.into_boxed_slice()).cast(), count))
}

/// Returns the devices that the `URXE_*` variables ask for. The variables are read once, and the devices last
/// as long as the process.
pub fn all() -> Result<&'static [Device]> {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    if let Some(devices) = DEVICES.get() {
        return Ok(devices);
    }
    urxe_runtime::observe::log::init();
    urxe_net::Setting::name_as_options();
    urxe_runtime::os::stack::note_library();
    for unknown in urxe_runtime::variables::unknown_in_environment() {
        tracing::warn!("{unknown}");
    }
    let config = Config::from_env().and_then(|config| config.with_a_port()).map_err(announce)?;
    let devices = verbs::Device::list(&config).map_err(announce)?;
    CONFIG.get_or_init(|| config);
    Ok(DEVICES.get_or_init(|| devices.into_iter().enumerate().map(Device::new).collect()))
}

/// Logs why there is no device, since the program can only say that there is none.
pub fn announce(error: urxe::Error) -> Error {
    tracing::error!("{error}");
    error.into()
}

impl Device {
    fn new((index, device): (usize, verbs::Device)) -> Self {
        let public = Public::new(ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_string(device.name()),
            dev_name: c_string(&format!("uverbs{index}")),
            dev_path: c_string(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: c_string(&format!("/sys/class/infiniband/{}", device.name())),
            ..Default::default()
        });
        Self { public, vendor: [0; 8], device }
    }
}

/// Returns as much of `text` as fits before a terminating zero.
pub fn c_string<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).filter(|_| at + 1 < N).map_or(0, |&byte| byte as c_char))
}

exports! {
    fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
        let list = present().and_then(|devices| c_list(devices.map(|(_, device)| device.public.as_ptr())));
        if let Some(count) = count {
            *count = list.as_ref().map_or(0, |&(_, count)| count);
        }
        Ok(list?.0)
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) -> () {
        if !list.is_null() {
            // SAFETY: it came from `ibv_get_device_list`, whose lists all have this length.
            drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(list, all()?.len() + 1)) });
        }
        Ok(())
    }

    fn ibv_get_device_name(device: Option<&Device>) -> *mut c_char {
        Ok(device.required()?.public.as_ptr().wrapping_byte_add(std::mem::offset_of!(ibv_device, name)).cast())
    }

    fn ibv_get_device_guid(device: Option<&Device>) -> u64 {
        Ok(device.required()?.device.guid().to_be())
    }

    /// Returns -1, "the kernel has no index for this device", which keeps programs from asking netlink.
    fn ibv_get_device_index(_device: Option<&Device>) -> c_int {
        Ok(-1)
    }

    /// Nothing is pinned, so a fork needs no preparation.
    fn ibv_is_fork_initialized() -> u32 {
        Ok(IBV_FORK_UNNEEDED)
    }

    fn ibv_fork_init() -> c_int {
        Ok(0)
    }

    fn ibv_dontfork_range(_start: *mut u8, _length: usize) -> c_int {
        Ok(0)
    }

    fn ibv_dofork_range(_start: *mut u8, _length: usize) -> c_int {
        Ok(0)
    }
}
