//! Memory regions and windows.

use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use urxe::verbs::{Access, MemoryRegion, MemoryWindow, Sge, WindowType};

use crate::boundary::{Error, Required, Result, Status, call, ensure, ensure_known, has, packed_array};
use crate::buf::Buf;
use crate::context::Context;
use crate::dm::Dm;
use crate::domains::Pd;
use crate::handle::{self, Handle, Object, Owner, Public};
use crate::sys::*;

#[repr(C)]
pub struct Mr {
    pub public: Public<ibv_mr>,
    registration: Mutex<Registration>,
    dm: Option<Arc<Dm>>,
    context: Arc<Context>,
}

/// What `ibv_rereg_mr` may change or keep.
struct Registration {
    region: MemoryRegion,
    pd: Arc<Pd>,
    access: Access,
}

#[repr(C)]
pub struct Mw {
    pub public: Public<ibv_mw>,
    window: MemoryWindow,
    pd: Arc<Pd>,
    context: Arc<Context>,
}

objects_of_a_context!(Mw);

impl Object for Mr {
    fn owner(&self) -> &Owner {
        &self.context
    }

    fn ensure_idle(&self) -> Result<()> {
        Ok(self.registration().region.ensure_no_windows()?)
    }
}

impl Mr {
    fn publish(registration: Registration, addr: *mut u8, length: usize, dm: Option<Arc<Dm>>) -> *mut ibv_mr {
        let Registration { region, pd, .. } = &registration;
        let context = pd.context.clone();
        let (lkey, rkey, handle) = (region.lkey().0, region.rkey().0, handle::number());
        let public =
            Public::new(ibv_mr { context: context.as_c(), pd: pd.as_c(), addr, length, handle, lkey, rkey });
        handle::publish(Self { public, registration: Mutex::new(registration), dm, context })
    }

    fn registration(&self) -> MutexGuard<'_, Registration> {
        urxe_net::lock(&self.registration)
    }

    fn reregister(&self, flags: u32, pd: Handle<Pd>, range: (*mut u8, usize), rights: u32) -> Result<()> {
        ensure(self.dm.is_none(), "it is device memory")?;
        let (changes, mut old) = (has(flags), self.registration());
        let pd = if changes(IBV_REREG_MR_CHANGE_PD) { pd.share_in(&self.context)? } else { old.pd.clone() };
        let access = if changes(IBV_REREG_MR_CHANGE_ACCESS) { access(rights)? } else { old.access };
        let (addr, length, iova) = match changes(IBV_REREG_MR_CHANGE_TRANSLATION) {
            true => (range.0, range.1, range.0 as u64),
            false => (member!(self.public, addr), member!(self.public, length), old.region.remote(0).addr),
        };
        // SAFETY: the program gives the device this memory, as it would to hardware.
        unsafe { old.region.reregister_raw(&pd.pd, addr, length, iova, access) }?;
        member!(self.public, pd = pd.as_c());
        member!(self.public, addr = addr);
        member!(self.public, length = length);
        (old.pd, old.access) = (pd, access);
        Ok(())
    }
}

/// Returns the rights among `flags`, and the hint of relaxed ordering. Other hints are dropped, as a device
/// may do.
pub fn access(flags: u32) -> Result<Access> {
    let rights = flags & !(IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE);
    Access::from_bits(rights)
        .map(|rights| rights | Access::from_bits_retain(flags) & Access::RELAXED_ORDERING)
        .ok_or_else(|| Error::invalid(format!("the access flags {flags:#x} have unknown bits")))
}

pub fn register(pd: Handle<Pd>, addr: *mut u8, length: usize, iova: u64, flags: u32) -> Result<*mut ibv_mr> {
    let (pd, access) = (pd.share()?, access(flags)?);
    // SAFETY: the program gives the device this memory, as it would to hardware.
    let region = unsafe { pd.pd.register_raw(addr, length, iova, access) }?;
    Ok(Mr::publish(Registration { region, pd, access }, addr, length, None))
}

exports! {
    fn ibv_reg_buf_mr(pd: Handle<Pd>, buf: Handle<Buf>, addr: *mut u8, length: usize, access: u32) -> *mut ibv_mr {
        buf.share()?.ensure_holds(pd, addr, length)?;
        register(pd, addr, length, addr as u64, access)
    }

    fn ibv_reg_mr(pd: Handle<Pd>, addr: *mut u8, length: usize, access: u32) -> *mut ibv_mr {
        register(pd, addr, length, addr as u64, access)
    }

    fn ibv_reg_mr_iova(pd: Handle<Pd>, addr: *mut u8, length: usize, iova: u64, access: u32) -> *mut ibv_mr {
        register(pd, addr, length, iova, access)
    }

    fn ibv_reg_mr_iova2(pd: Handle<Pd>, addr: *mut u8, length: usize, iova: u64, access: u32) -> *mut ibv_mr {
        register(pd, addr, length, iova, access)
    }

    fn ibv_reg_mr_ex(pd: Handle<Pd>, attr: Option<&ibv_mr_init_attr>) -> *mut ibv_mr {
        let attr = attr.required()?;
        ensure_known(attr.comp_mask, IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_BUF, "comp_mask")?;
        let given = has(attr.comp_mask as u32);
        ensure(given(IBV_REG_MR_MASK_ADDR), "comp_mask must give an address")?;
        if given(IBV_REG_MR_MASK_BUF) {
            Handle::<Buf>::from_c(attr.buf).share()?.ensure_holds(pd, attr.addr, attr.length)?;
        }
        let iova = if given(IBV_REG_MR_MASK_IOVA) { attr.iova } else { attr.addr as u64 };
        register(pd, attr.addr, attr.length, iova, attr.access)
    }

    /// This verb has two failure values: `IBV_REREG_MR_ERR_INPUT` for invalid arguments, and
    /// `IBV_REREG_MR_ERR_CMD` if the device refuses.
    fn ibv_rereg_mr(mr: Handle<Mr>, flags: u32, pd: Handle<Pd>, addr: *mut u8, length: usize, access: u32) -> c_int {
        const _: () = assert!(IBV_REREG_MR_ERR_INPUT == -1);
        let changes = has(flags);
        ensure(!mr.is_null(), "the region is null")?;
        ensure(flags != 0 && !changes(!IBV_REREG_MR_FLAGS_SUPPORTED), "the flags are empty or unknown")?;
        ensure(!changes(IBV_REREG_MR_CHANGE_TRANSLATION) || length > 0, "the new range is empty")?;
        let Status(errno) = call("ibv_rereg_mr", || mr.get()?.reregister(flags, pd, (addr, length), access));
        Ok(if errno == 0 { 0 } else { IBV_REREG_MR_ERR_CMD })
    }

    fn ibv_dereg_mr(mr: Handle<Mr>) -> Status {
        mr.destroy()
    }
}

callbacks! {
    pub fn ibv_reg_dm_mr(pd: Handle<Pd>, dm: Handle<Dm>, offset: u64, length: usize, flags: u32) -> *mut ibv_mr {
        let (pd, access) = (pd.share()?, access(flags)?);
        let dm = dm.share_in(&pd.context)?;
        ensure(access.contains(Access::ZERO_BASED), "device memory needs IBV_ACCESS_ZERO_BASED")?;
        let region = pd.pd.register(&dm.memory.slice(offset.try_into().unwrap_or(usize::MAX), length)?, access)?;
        Ok(Mr::publish(Registration { region, pd, access }, ptr::null_mut(), length, Some(dm)))
    }

    /// Always synchronous, with or without `IBV_ADVISE_MR_FLAG_FLUSH`.
    pub fn ibv_advise_mr(pd: Handle<Pd>, advice: u32, flags: u32, sges: *const Sge, count: u32) -> Status {
        ensure(flags & !IBV_ADVISE_MR_FLAG_FLUSH == 0, "the flags are unknown")?;
        if advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
            return Err(Error::unsupported("the advice is unknown"));
        }
        let for_writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        let fault_in = advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT;
        // SAFETY: the program has `count` entries there.
        let (pd, sges) = (&pd.get()?.pd, &*unsafe { packed_array(sges, count) }?);
        Ok(sges.iter().try_for_each(|sge| pd.prefetch(sge, for_writing, fault_in))?)
    }

    pub fn ibv_alloc_mw(pd: Handle<Pd>, mw_type: u32) -> *mut ibv_mw {
        let kind = [WindowType::One, WindowType::Two].into_iter().find(|&kind| kind as u32 == mw_type);
        let pd = pd.share()?;
        let window = pd.pd.create_window(kind.ok_or_else(|| Error::invalid("a window is of type 1 or 2"))?)?;
        let (context, rkey, handle) = (pd.context.clone(), window.rkey().0, handle::number());
        let public = Public::new(ibv_mw { context: context.as_c(), pd: pd.as_c(), rkey, handle, mw_type });
        Ok(handle::publish(Mw { public, window, pd, context }))
    }

    pub fn ibv_dealloc_mw(mw: Handle<Mw>) -> Status {
        mw.destroy()
    }
}
