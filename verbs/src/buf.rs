//! Buffers that the device allocates for the program. Ours are ordinary memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use urxe_runtime::os::memory::ensure_room;

use crate::boundary::{Error, Required, Result, ensure};
use crate::domains::Pd;
use crate::handle::{self, Handle, Object, Owner};

pub struct Buf {
    start: usize,
    layout: Layout,
    pd: Arc<Pd>,
}

impl Object for Buf {
    fn owner(&self) -> &Owner {
        self.pd.owner()
    }
}

impl Buf {
    fn new(pd: Arc<Pd>, size: usize) -> Option<Self> {
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let layout = Layout::from_size_align(size.max(1), page).ok()?;
        // The buffer is the program's, so it bypasses the library's allocator, which would keep a reserve for it.
        // SAFETY: the size is not zero.
        let start = unsafe { System.alloc(layout) }.expose_provenance();
        (start != 0).then(|| Self { start, layout, pd })
    }

    /// Fails unless this range of the buffer may be registered in `pd`.
    pub fn ensure_holds(&self, pd: Handle<Pd>, addr: *mut u8, length: usize) -> Result<()> {
        ensure(ptr::eq(pd.get()?, &*self.pd), "the buffer belongs to another protection domain")?;
        let end = addr.addr().checked_sub(self.start).and_then(|offset| offset.checked_add(length));
        ensure(end.is_some_and(|end| end <= self.layout.size()), "the range is not within the buffer")
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { System.dealloc(ptr::with_exposed_provenance_mut(self.start), self.layout) };
    }
}

exports! {
    fn ibv_alloc_buf(pd: Handle<Pd>, size: usize, out: Option<&mut *mut Buf>) -> *mut u8 {
        let out = out.required()?;
        ensure_room(0)?;
        let buf = Buf::new(pd.share()?, size).ok_or_else(|| Error::new(libc::ENOMEM, "out of memory"))?;
        let start = ptr::with_exposed_provenance_mut(buf.start);
        *out = handle::publish::<Buf, _>(buf);
        Ok(start)
    }

    fn ibv_export_buf_dmabuf_fd(_buf: Handle<Buf>) -> c_int {
        Err(Error::new(libc::ENODATA, "the buffer is ordinary memory"))
    }

    fn ibv_free_buf(buf: Handle<Buf>) -> () {
        buf.destroy()
    }
}
