//! Socket addresses, and `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::{io, ptr};

use libc::{sockaddr, sockaddr_storage, socklen_t};
use socket2::{SockAddr, SockAddrStorage};

use super::sys::*;
use crate::boundary::{Error, Required, Result, array, ensure};

/// Reads an address that the program gives. Like any argument, it is trusted to be null or valid.
pub fn read(address: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: every kind of address starts with its family.
    let length = match c_int::from(unsafe { address.as_ref() }.required()?.sa_family) {
        libc::AF_INET => size_of::<libc::sockaddr_in>(),
        libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
        _ => return Err(Error::invalid("an address is neither AF_INET nor AF_INET6")),
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the family gives the address's length, and the storage has room for any.
    let address = unsafe {
        ptr::copy_nonoverlapping(address.cast::<u8>(), ptr::from_mut(&mut storage).cast(), length);
        SockAddr::new(storage, length as socklen_t)
    };
    address.as_socket().required()
}

pub fn to_storage(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: `SockAddrStorage` is a transparent wrapper of `sockaddr_storage`.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}

/// Copies an address into `malloc` memory, as programs that build or edit these lists expect.
fn duplicate(address: *const sockaddr, length: socklen_t) -> Result<(*mut sockaddr, socklen_t)> {
    // SAFETY: an address comes with its length.
    let bytes = unsafe { array(address.cast::<u8>(), length) }?;
    if bytes.is_empty() {
        return Ok((ptr::null_mut(), 0));
    }
    let copy = allocate::<u8>(bytes.len())?;
    // SAFETY: it was allocated with this length.
    unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok((copy.cast(), length))
}

fn allocate<T>(count: usize) -> Result<*mut T> {
    // SAFETY: always safe to call.
    let memory = unsafe { libc::calloc(count, size_of::<T>()) };
    if memory.is_null() { Err(io::Error::last_os_error().into()) } else { Ok(memory.cast()) }
}

/// An `rdma_addrinfo` list that is ours to free.
pub struct AddressInfo(*mut rdma_addrinfo);

// SAFETY: nothing else points into the list.
unsafe impl Send for AddressInfo {}

impl AddressInfo {
    /// Builds the list. The inner error is a `getaddrinfo` error code.
    pub fn look_up(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
    ) -> Result<std::result::Result<Self, c_int>> {
        let has_name = !node.is_null() || !service.is_null();
        ensure(has_name || hints.is_some(), "there is no node, service or hint")?;
        let hints = hints.copied().unwrap_or_default();
        if hints.ai_flags & RAI_SA != 0 {
            return Err(Error::unsupported("RoCE has no subnet administrator to ask"));
        }
        let list = Self(allocate(1)?);
        // SAFETY: it is allocated, and zeros are valid for it.
        let info = unsafe { &mut *list.0 };
        (info.ai_flags, info.ai_family) = (hints.ai_flags, hints.ai_family);
        (info.ai_qp_type, info.ai_port_space) = (hints.ai_qp_type, hints.ai_port_space);
        if has_name {
            match resolve_name(node, service, info)? {
                0 => {}
                code => return Ok(Err(code)),
            }
        } else {
            (info.ai_dst_addr, info.ai_dst_len) = duplicate(hints.ai_dst_addr, hints.ai_dst_len)?;
        }
        if info.ai_src_len == 0 {
            (info.ai_src_addr, info.ai_src_len) = duplicate(hints.ai_src_addr, hints.ai_src_len)?;
        }
        Ok(Ok(list))
    }

    pub fn into_raw(self) -> *mut rdma_addrinfo {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for AddressInfo {
    fn drop(&mut self) {
        while !self.0.is_null() {
            // SAFETY: each entry, and all that it points at, is from `malloc` and freed only here.
            unsafe {
                let info = *self.0;
                let names = [info.ai_src_canonname.cast(), info.ai_dst_canonname.cast()];
                let addresses = [info.ai_src_addr.cast(), info.ai_dst_addr.cast()];
                for part in [names, addresses, [info.ai_route, info.ai_connect]].into_iter().flatten() {
                    libc::free(part);
                }
                libc::free(self.0.cast());
                self.0 = info.ai_next;
            }
        }
    }
}

/// Completes `info`, which holds the hints, with the first result of `getaddrinfo`. Returns that call's code.
fn resolve_name(node: *const c_char, service: *const c_char, info: &mut rdma_addrinfo) -> Result<c_int> {
    let is_passive = info.ai_flags & RAI_PASSIVE != 0;
    let is_datagram =
        info.ai_qp_type == IBV_QPT_UD || matches!(info.ai_port_space, RDMA_PS_UDP | RDMA_PS_IPOIB);
    let flag = |set: bool, flag: c_int| if set { flag } else { 0 };
    let hints = libc::addrinfo {
        ai_flags: flag(is_passive, libc::AI_PASSIVE)
            | flag(info.ai_flags & RAI_NUMERICHOST != 0, libc::AI_NUMERICHOST),
        ai_family: info.ai_family,
        ai_socktype: if is_datagram { libc::SOCK_DGRAM } else { libc::SOCK_STREAM },
        // SAFETY: it holds only integers and raw pointers.
        ..unsafe { std::mem::zeroed() }
    };
    let mut found = ptr::null_mut();
    // SAFETY: the names are the program's, and trusted. A success gives at least one entry.
    let (family, address) = unsafe {
        match libc::getaddrinfo(node, service, &hints, &mut found) {
            0 => {}
            code => return Ok(code),
        }
        let first = ((*found).ai_family, duplicate((*found).ai_addr, (*found).ai_addrlen));
        libc::freeaddrinfo(found);
        first
    };
    if is_passive {
        (info.ai_src_addr, info.ai_src_len) = address?;
    } else {
        (info.ai_dst_addr, info.ai_dst_len) = address?;
    }
    (info.ai_flags, info.ai_family) = (info.ai_flags & RAI_PASSIVE, family);
    if info.ai_qp_type == 0 {
        info.ai_qp_type = if is_datagram { IBV_QPT_UD } else { IBV_QPT_RC };
    }
    if info.ai_port_space == 0 {
        info.ai_port_space = if is_datagram { RDMA_PS_UDP } else { RDMA_PS_TCP };
    }
    Ok(0)
}

exports! {
    fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
        result: Option<&mut *mut rdma_addrinfo>,
    ) -> c_int {
        let result = result.required()?;
        Ok(AddressInfo::look_up(node, service, hints)?.map(|list| *result = list.into_raw()).err().unwrap_or(0))
    }

    fn rdma_freeaddrinfo(list: *mut rdma_addrinfo) -> () {
        drop(AddressInfo(list));
        Ok(())
    }
}
