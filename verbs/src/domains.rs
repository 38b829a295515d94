//! Protection, parent, thread and XRC domains.

use std::sync::Arc;
use std::{io, mem};

use urxe::verbs;
use urxe_runtime::os::memory::ensure_room;

use crate::boundary::{Error, Required, Result, Status, ensure, ensure_known};
use crate::context::Context;
use crate::handle::{self, Handle, Object, Owner, Public};
use crate::sys::*;

#[repr(C)]
pub struct Pd {
    public: Public<ibv_pd>,
    pub pd: verbs::Pd,
    pub context: Arc<Context>,
    /// For a parent domain: the PD and thread domain that it was made from. It protects exactly what that PD
    /// does.
    parts: Option<(Arc<Pd>, Option<Arc<Td>>)>,
}

/// A thread domain: the program's promise not to use some objects from two threads at once. urxe takes no
/// advantage of it.
#[repr(C)]
pub struct Td {
    public: Public<ibv_td>,
    context: Arc<Context>,
}

#[repr(C)]
pub struct Xrcd {
    public: Public<ibv_xrcd>,
    /// Shared by all handles that were opened on the same file.
    pub xrcd: Arc<verbs::Xrcd>,
    file: Option<FileId>,
    context: Arc<Context>,
}

type FileId = (libc::dev_t, libc::ino_t);

objects_of_a_context!(Pd, Td);

impl Object for Xrcd {
    fn owner(&self) -> &Owner {
        &self.context
    }

    fn key(&self) -> Option<u64> {
        self.file.map(|(_, inode)| inode)
    }
}

impl Pd {
    /// Creates the PD that librdmacm's ids share by default.
    pub fn publish_default(context: Arc<Context>) -> Result<*mut ibv_pd> {
        let pd = context.context.create_default_pd()?;
        Ok(Self::publish(context, pd, None))
    }

    fn publish(
        context: Arc<Context>,
        pd: verbs::Pd,
        parts: Option<(Arc<Pd>, Option<Arc<Td>>)>,
    ) -> *mut ibv_pd {
        let public = Public::new(ibv_pd { context: context.as_c(), handle: handle::number() });
        handle::publish(Self { public, pd, context, parts })
    }
}

fn file_id(fd: libc::c_int) -> Result<FileId> {
    // SAFETY: a `stat` is only integers, and `fstat` writes nothing else.
    let (outcome, status) = unsafe {
        let mut status = mem::zeroed();
        (libc::fstat(fd, &mut status), status)
    };
    if outcome == 0 { Ok((status.st_dev, status.st_ino)) } else { Err(io::Error::last_os_error().into()) }
}

/// Returns the domain that this process has on `file`, or creates one, as `O_CREAT` and `O_EXCL` in `flags`
/// allow.
fn open_domain(context: &Context, file: Option<FileId>, flags: libc::c_int) -> Result<Arc<verbs::Xrcd>> {
    let name = context.context.device().name();
    let is_usable = |other: &Context| other.context.device().name() == name;
    match file.and_then(|(_, inode)| {
        handle::find(inode, |other: &Xrcd| other.file == file && is_usable(&other.context))
    }) {
        Some(_) if flags & libc::O_EXCL != 0 => {
            Err(Error::new(libc::EEXIST, "the file has a domain already"))
        }
        Some(other) => Ok(other.xrcd.clone()),
        None if flags & libc::O_CREAT != 0 => Ok(Arc::new(context.context.create_xrcd()?)),
        None => Err(Error::new(libc::ENOENT, "this process has no domain on the file; give O_CREAT")),
    }
}

exports! {
    fn ibv_alloc_pd(context: Handle<Context>) -> *mut ibv_pd {
        let context = context.share()?;
        let pd = context.context.create_pd()?;
        Ok(Pd::publish(context, pd, None))
    }

    fn ibv_dealloc_pd(pd: Handle<Pd>) -> Status {
        pd.destroy()
    }
}

callbacks! {
    /// The program's allocators are ignored, which the verb allows.
    pub fn ibv_alloc_parent_domain(context: Handle<Context>, attr: Option<&ibv_parent_domain_init_attr>) -> *mut ibv_pd {
        let (context, attr) = (context.share()?, attr.required()?);
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        ensure_known(attr.comp_mask, known, "comp_mask")?;
        let pd = Handle::<Pd>::from_c(attr.pd).share_in(&context)?;
        let td = Handle::from_c(attr.td).optional_in(&context)?;
        Ok(Pd::publish(context, pd.pd.clone(), Some((pd, td))))
    }

    pub fn ibv_alloc_td(context: Handle<Context>, attr: Option<&ibv_td_init_attr>) -> *mut ibv_td {
        let context = context.share()?;
        ensure_known(attr.required()?.comp_mask, 0u32, "comp_mask")?;
        ensure_room(0)?;
        Ok(handle::publish(Td { public: Public::new(ibv_td { context: context.as_c() }), context }))
    }

    pub fn ibv_dealloc_td(td: Handle<Td>) -> Status {
        td.destroy()
    }

    pub fn ibv_open_xrcd(context: Handle<Context>, attr: Option<&ibv_xrcd_init_attr>) -> *mut ibv_xrcd {
        let (context, attr) = (context.share()?, attr.required()?);
        let needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        ensure(attr.comp_mask == needed, "comp_mask must give fd and oflags")?;
        let file = (attr.fd != -1).then(|| file_id(attr.fd)).transpose()?;
        ensure_room(0)?;
        let xrcd = open_domain(&context, file, attr.oflags)?;
        let public = Public::new(ibv_xrcd { context: context.as_c() });
        Ok(handle::publish(Xrcd { public, xrcd, file, context }))
    }

    pub fn ibv_close_xrcd(xrcd: Handle<Xrcd>) -> Status {
        xrcd.destroy()
    }
}
