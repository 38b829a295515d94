//! Tells the user of a copy of libibverbs that a preload cannot replace, such as one linked into a Python extension.
//!
//! Such a copy finds no device, and most programs then fall back to TCP in silence. It gives itself away when it
//! looks for devices: every version lists a directory named `infiniband_verbs`.

use std::ffi::{CStr, c_int, c_void};
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memchr::memmem;
use urxe_runtime::os::modules::Module;
use urxe_runtime::os::stack;

use crate::unnoticed;

/// How many callers are examined, since a sanitizer or another preload may stand between libibverbs and us.
const CALLERS: usize = 3;

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// To be called when the program lists `directory`, which is among the RDMA files.
#[cold]
pub fn on_listing(directory: &CStr) {
    if directory.to_bytes().ends_with(b"/infiniband_verbs") && !HAS_WARNED.load(Relaxed) {
        unnoticed(warn_if_libibverbs_calls);
    }
}

fn warn_if_libibverbs_calls() {
    let mut callers = [0; CALLERS];
    let count = stack::unwind(&mut callers);
    let modules = Module::loaded();
    let mut calling = callers[..count].iter().filter_map(|&address| Some(Module::find(&modules, address)?.0));
    let Some(module) = calling.find(|module| contains_libibverbs(module)) else { return };
    if HAS_WARNED.swap(true, Relaxed) {
        return;
    }
    let path = &module.path;
    if module.file_name().starts_with("libibverbs") {
        tracing::warn!(
            "a caller of {path:?} bypasses the preload, so it will not see the device: load it without RTLD_DEEPBIND"
        );
    } else {
        tracing::warn!(
            "{path:?} is linked statically with libibverbs, so it will not see the device: link it with the shared library"
        );
    }
}

/// Searches the module's constants for the start of libibverbs' own warnings.
fn contains_libibverbs(module: &Module) -> bool {
    unsafe extern "C" fn search(info: *mut libc::dl_phdr_info, _: usize, bias: *mut c_void) -> c_int {
        // SAFETY: the loader describes a module that stays loaded during this call, and the segments are readable.
        unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let is_constant = |it: &&libc::Elf64_Phdr| {
                it.p_type == libc::PT_LOAD && it.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R
            };
            let has_text = |segment: &libc::Elf64_Phdr| {
                let start = std::ptr::with_exposed_provenance((info.dlpi_addr + segment.p_vaddr) as usize);
                memmem::find(slice::from_raw_parts(start, segment.p_filesz as usize), b"libibverbs: Warning")
                    .is_some()
            };
            (info.dlpi_addr == bias.addr() as u64 && headers.iter().filter(is_constant).any(has_text)).into()
        }
    }
    // SAFETY: `search` takes its last argument as a number. The iteration returns the first result that is not 0.
    unsafe {
        libc::dl_iterate_phdr(Some(search), std::ptr::without_provenance_mut(module.bias as usize)) != 0
    }
}
