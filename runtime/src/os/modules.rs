//! Lists a process's loaded executable and libraries, to translate its addresses into file addresses.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::{fs, slice};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Module {
    pub path: String,
    /// The module's executable segment in the process.
    pub code: Range<u64>,
    /// What the loader has added to the file's addresses.
    pub bias: u64,
}

impl Module {
    /// Returns the module that has the code at `address`, and the address in its file.
    pub fn find(modules: &[Self], address: u64) -> Option<(&Self, u64)> {
        let module = modules.iter().find(|module| module.code.contains(&address))?;
        Some((module, address.wrapping_sub(module.bias)))
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Returns the modules that are loaded now.
    pub fn loaded() -> Vec<Self> {
        let mut modules = Vec::<Self>::new();
        // SAFETY: `add` is given the list that it expects.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut modules).cast()) };
        for module in &mut modules {
            // The loader reports no name for the executable, and may report a relative one for a library.
            let path = match &*module.path {
                "" => fs::read_link("/proc/self/exe"),
                path if path.starts_with('/') => continue,
                path => fs::canonicalize(path),
            };
            if let Ok(path) = path {
                module.path = path.to_string_lossy().into_owned();
            }
        }
        modules
    }
}

/// # Safety
/// `info` must be the loader's, and `modules` must point at a `Vec<Module>`.
unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, modules: *mut c_void) -> c_int {
    // SAFETY: the caller's promise; and the loader gives a name and that many headers.
    let (bias, name, headers, modules) = unsafe {
        let info = &*info;
        let name = if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) };
        let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        (info.dlpi_addr, name, headers, &mut *modules.cast::<Vec<Module>>())
    };
    for header in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_X != 0) {
        let (path, start) = (OsStr::from_bytes(name.to_bytes()), bias.wrapping_add(header.p_vaddr));
        modules.push(Module {
            path: path.to_string_lossy().into_owned(),
            code: start..start + header.p_memsz,
            bias,
        });
    }
    0
}
