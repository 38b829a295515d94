//! Functions for what the device lacks. The system's library would crash on our objects.
//!
//! In C a function may ignore its arguments, so these declare none.

use std::ffi::{c_int, c_void};

use crate::boundary::{Count, Error, MinusOne, Status};

macro_rules! unsupported {
    ($($reason:literal { $($name:ident -> $convention:ty,)* })*) => {
        exports! {$($(
            fn $name() -> $convention {
                Err(Error::unsupported($reason))
            }
        )*)*}
    };
}

unsupported! {
    "objects belong to one process, and cannot be imported" {
        ibv_import_device -> *mut c_void,
        ibv_import_dm -> *mut c_void,
        ibv_import_mr -> *mut c_void,
        ibv_import_pd -> *mut c_void,
        ibv_unimport_dm -> (),
        ibv_unimport_mr -> (),
        ibv_unimport_pd -> (),
    }
    "the device does no DMA" {
        ibv_alloc_dmah -> *mut c_void,
        ibv_dealloc_dmah -> Status,
        ibv_dm_export_dmabuf_fd -> MinusOne,
        ibv_reg_dmabuf_mr -> *mut c_void,
    }
    "the device has no completion counters" {
        _ibv_query_comp_cntr_caps -> Status,
        ibv_create_comp_cntr -> *mut c_void,
        ibv_destroy_comp_cntr -> Status,
        ibv_inc_comp_cntr -> Status,
        ibv_inc_err_comp_cntr -> Status,
        ibv_qp_attach_comp_cntr -> Status,
        ibv_read_comp_cntr -> Status,
        ibv_read_err_comp_cntr -> Status,
        ibv_set_comp_cntr -> Status,
        ibv_set_err_comp_cntr -> Status,
    }
    "the device has no vendor's connection options" {
        ibv_query_ece -> Status,
        ibv_set_ece -> Status,
    }
    "the kernel's IP stack resolves Ethernet addresses" {
        ibv_resolve_eth_l2_from_gid -> Count<c_int>,
    }
}
