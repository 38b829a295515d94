//! Device memory.

use std::sync::Arc;

use urxe::verbs::{Buffer, DeviceMemory};

use crate::boundary::{Error, Required, Result, Status, array, ensure, ensure_known};
use crate::context::Context;
use crate::handle::{self, Handle, Object, Public};
use crate::sys::*;

#[repr(C)]
pub struct Dm {
    public: Public<ibv_dm>,
    pub memory: DeviceMemory,
    context: Arc<Context>,
}

objects_of_a_context!(Dm);

impl Dm {
    fn range(&self, offset: u64, length: usize) -> Result<Buffer> {
        let is_aligned = offset.is_multiple_of(4) && length.is_multiple_of(4);
        ensure(is_aligned, "as on hardware, offset and length must be multiples of 4")?;
        let range = usize::try_from(offset).ok().and_then(|offset| self.memory.slice(offset, length).ok());
        range.ok_or_else(|| Error::new(libc::EFAULT, "the range passes the end of the device memory"))
    }
}

callbacks! {
    /// Device memory is addressed only by offset, so any requested alignment holds.
    pub fn ibv_alloc_dm(context: Handle<Context>, attr: Option<&ibv_alloc_dm_attr>) -> *mut ibv_dm {
        let (context, attr) = (context.share()?, attr.required()?);
        ensure_known(attr.comp_mask, 0u32, "comp_mask")?;
        let memory = context.context.allocate_device_memory(attr.length)?;
        let public = Public::new(ibv_dm {
            context: context.as_c(),
            memcpy_to_dm: ibv_memcpy_to_dm as Op,
            memcpy_from_dm: ibv_memcpy_from_dm as Op,
            comp_mask: IBV_DM_MASK_HANDLE,
            handle: handle::number(),
        });
        Ok(handle::publish(Dm { public, memory, context }))
    }

    pub fn ibv_free_dm(dm: Handle<Dm>) -> Status {
        dm.destroy()
    }

    fn ibv_memcpy_to_dm(dm: Handle<Dm>, offset: u64, from: *const u8, length: usize) -> Status {
        let range = dm.get_for_query()?.range(offset, length)?;
        // SAFETY: the program has `length` bytes there.
        Ok(range.write(0, unsafe { array(from, length) }?)?)
    }

    fn ibv_memcpy_from_dm(into: *mut u8, dm: Handle<Dm>, offset: u64, length: usize) -> Status {
        let range = dm.get_for_query()?.range(offset, length)?;
        ensure(!into.is_null(), "the destination is null")?;
        // SAFETY: the program has `length` bytes there.
        Ok(range.read(0, unsafe { std::slice::from_raw_parts_mut(into, length) })?)
    }
}
