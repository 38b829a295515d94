//! Creates, migrates and destroys an `rdma_cm_id`.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::{mem, ptr};

use urxe::cm::{Ece, Id, PortSpace};
use urxe_net::Generation;
use urxe_runtime::observe::recorder::{Blocked, Wait};

use super::address::{self, AddressInfo};
use super::channel::{Channel, ChannelPointer, rdma_ack_cm_event};
use super::devices;
use super::event::Local;
use super::multicast::Membership;
use super::sys::*;
use crate::boundary::{Error, MinusOne, Required, Result, ensure};
use crate::handle::Public;
use crate::sys::*;

/// The public `rdma_cm_id`, followed by the first private fields that the system's librdmacm puts after it.
///
/// rsockets call two private functions of the system's librdmacm on our ids. One reads `sync`. The other
/// reads `device`, and if that is null asks libibverbs instead.
#[repr(C)]
#[derive(Default)]
pub struct Head {
    pub id: rdma_cm_id,
    device: usize,
    unread: ([usize; 2], [c_int; 2]),
    pub sync: c_int,
}

#[repr(C)]
pub struct CmId {
    pub public: Public<Head>,
    pub path: Public<ibv_sa_path_rec>,
    pub id: Id,
    generation: Generation,
    state: Mutex<State>,
    acknowledged: Condvar,
}

pub struct State {
    pub channel: &'static Channel,
    /// Keeps the device's default PD alive.
    device: Option<devices::Use>,
    /// The number of events that the program has taken and not acknowledged.
    pub unacknowledged: usize,
    /// One for each `EventKind::User` that waits on the channel.
    pub local_events: VecDeque<Local>,
    pub groups: Vec<Membership>,
    /// The attributes with which a listening endpoint creates a QP for each request.
    pub qp_template: Option<Public<ibv_qp_init_attr>>,
    pub local_ece: Ece,
    pub remote_ece: Ece,
    pub address_info: Option<AddressInfo>,
}

/// An id as the program passes it. Like any argument, it is trusted to be null or valid.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct IdPointer(pub *mut rdma_cm_id);

impl IdPointer {
    fn any<'a>(self) -> Result<&'a CmId> {
        // SAFETY: the program keeps an id alive for the call that it passes it to.
        unsafe { self.0.cast::<CmId>().as_ref() }.required()
    }

    pub fn get<'a>(self) -> Result<&'a CmId> {
        let inherited = || Error::new(libc::EBADF, "the id was made before a fork");
        Some(self.any()?).filter(|id| id.generation.is_current()).ok_or_else(inherited)
    }
}

impl CmId {
    /// Creates an id with the context, port space and QP type of `public`. The caller adds it to `channel`.
    ///
    /// One reference is leaked on behalf of the program, and `rdma_destroy_id` reclaims it.
    pub fn new(id: Id, channel: &'static Channel, public: rdma_cm_id) -> Arc<Self> {
        let rdma_cm_id { context, ps, qp_type, .. } = public;
        let public = rdma_cm_id { channel: channel.as_c(), context, ps, qp_type, ..Default::default() };
        let state = State {
            channel,
            device: None,
            unacknowledged: 0,
            local_events: VecDeque::new(),
            groups: Vec::new(),
            qp_template: None,
            local_ece: Ece::default(),
            remote_ece: Ece::default(),
            address_info: None,
        };
        let id = Arc::new(Self {
            public: Public::new(Head { id: public, ..Head::default() }),
            path: Public::new(Default::default()),
            id,
            generation: Generation::current(),
            state: Mutex::new(state),
            acknowledged: Condvar::new(),
        });
        mem::forget(id.clone());
        id
    }

    /// Creates an id. If `channel` is null, the id is synchronous and gets a private channel.
    pub fn create(
        channel: ChannelPointer,
        context: *mut c_void,
        ps: c_int,
        qp_type: u32,
    ) -> Result<IdPointer> {
        let (space, qp_type) = match ps {
            RDMA_PS_TCP => (PortSpace::Tcp, IBV_QPT_RC),
            RDMA_PS_UDP => (PortSpace::Udp, IBV_QPT_UD),
            RDMA_PS_IPOIB => (PortSpace::Ipoib, IBV_QPT_UD),
            RDMA_PS_IB => (PortSpace::Ib, qp_type),
            _ => return Err(Error::invalid("there is no such port space")),
        };
        let (devices, kind) = (devices::all()?, crate::qp_create::qp_type(qp_type)?);
        let own_channel = channel.or_new()?;
        let id = Id::new(&*own_channel.events()?, &devices, space, kind);
        if id.is_err() && channel.is_null() {
            own_channel.destroy();
        }
        let id = Self::new(id?, own_channel, rdma_cm_id { context, ps, qp_type, ..Default::default() });
        member!(id.public, sync = channel.is_null().into());
        own_channel.contents().ids.insert(id.id.token(), id.clone());
        Ok(id.as_c())
    }

    pub fn as_c(&self) -> IdPointer {
        IdPointer(ptr::from_ref(self).cast_mut().cast())
    }

    /// Locks the state. A channel's contents must be locked first, if both are needed.
    pub fn state(&self) -> MutexGuard<'_, State> {
        urxe_net::lock(&self.state)
    }

    pub fn is_synchronous(&self) -> bool {
        member!(self.public, sync) != 0
    }

    pub fn is_datagram(&self) -> bool {
        member!(self.public, id.qp_type) == IBV_QPT_UD
    }

    /// Queues an event that the library raises by itself.
    pub fn post(&self, event: Local) -> Result<()> {
        let mut state = self.state();
        self.id.post(0)?;
        state.local_events.push_back(event);
        Ok(())
    }

    pub fn acknowledge(&self) {
        if self.generation.is_current() {
            self.state().unacknowledged -= 1;
            self.acknowledged.notify_all();
        }
    }

    /// Acknowledges the event that a synchronous id holds.
    pub fn drop_event(&self) {
        let event = member!(self.public, id.event);
        if !event.is_null() {
            member!(self.public, id.event = ptr::null_mut());
            rdma_ack_cm_event(event);
        }
    }

    fn await_acknowledgements(&self) {
        if self.state().unacknowledged > 0 {
            let blocked = Blocked::begin(Wait::Acknowledgement);
            drop(self.acknowledged.wait_while(self.state(), |state| state.unacknowledged > 0));
            blocked.end();
        }
    }

    /// Copies the id's addresses and device into the public struct.
    pub fn publish_addresses(&self) -> Result<()> {
        if let Some(local) = self.id.local_address() {
            member!(self.public, id.route.src_storage = address::to_storage(local));
            member!(self.public, id.route.sgid = local.ip().into());
        }
        if let Some(path) = self.id.path() {
            member!(self.public, id.route.dst_storage = address::to_storage(path.remote));
            member!(self.public, id.route.dgid = path.remote.ip().into());
        }
        if let Some(device) = self.id.context().filter(|_| member!(self.public, id.verbs).is_null()) {
            let (context, pd, in_use) = devices::context_and_pd(device)?;
            self.state().device = Some(in_use);
            member!(self.public, id.verbs = context);
            member!(self.public, id.pd = pd);
            member!(self.public, id.port_num = 1);
            member!(self.public, id.route.pkey = u16::MAX);
        }
        Ok(())
    }

    pub fn migrate(&self, channel: ChannelPointer) -> Result<()> {
        ensure(!(self.is_synchronous() && channel.is_null()), "the id is synchronous already")?;
        let (old, new, token) = (self.state().channel, channel.or_new()?, self.id.token());
        if ptr::eq(old, new) {
            return Ok(());
        }
        // Add the id to the new channel first: a channel must know an id whenever it can return that id's
        // events.
        let events = new.events()?;
        let shared = old.contents().ids.get(&token).cloned().required()?;
        new.contents().ids.insert(token, shared);
        self.state().channel = new;
        member!(self.public, id.channel = new.as_c());
        {
            let mut contents = old.contents();
            self.id.migrate(&events)?;
            contents.ids.remove(&token);
        }
        if self.is_synchronous() {
            self.drop_event();
            old.destroy();
        }
        member!(self.public, sync = channel.is_null().into());
        Ok(())
    }
}

exports! {
    fn rdma_create_id(channel: ChannelPointer, id: Option<&mut IdPointer>, context: *mut c_void, ps: c_int) -> MinusOne {
        let id = id.required()?;
        *id = CmId::create(channel, context, ps, IBV_QPT_RC)?;
        Ok(())
    }

    fn rdma_destroy_id(id: IdPointer) -> MinusOne {
        // In a forked child the connection is the parent's, and its locks may be held for ever.
        if !id.any()?.generation.is_current() {
            return Ok(());
        }
        // SAFETY: this is the reference that `CmId::new` leaked for the program.
        let id = unsafe { Arc::from_raw(id.0.cast::<CmId>()) };
        let channel = id.state().channel;
        {
            let mut contents = channel.contents();
            contents.ids.remove(&id.id.token());
            id.id.close();
        }
        id.drop_event();
        id.await_acknowledgements();
        if id.is_synchronous() {
            channel.destroy();
        }
        let in_use = id.state().device.take();
        drop(in_use);
        Ok(())
    }

    fn rdma_migrate_id(id: IdPointer, channel: ChannelPointer) -> MinusOne {
        let id = id.get()?;
        let earlier = id.state().unacknowledged;
        id.migrate(channel)?;
        if earlier > 0 {
            id.await_acknowledgements();
        }
        Ok(())
    }

    fn rdma_set_option(id: IdPointer, level: c_int, name: c_int, value: *const u8, length: usize) -> MinusOne {
        // SAFETY: a value comes with its length.
        let (id, value) = (&id.get()?.id, unsafe { crate::boundary::array(value, length) }?);
        let is_set = value.iter().any(|&byte| byte != 0);
        Ok(match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[tos]) => id.configure(|it| it.traffic_class = tos),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[code]) => id.configure(|it| it.ack_timeout = Some(code)),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => id.configure(|it| it.reuse_address = is_set),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => id.configure(|it| it.ipv6_only = is_set),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return Err(Error::invalid("the option's value has the wrong size"));
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, _) => return Err(Error::unsupported("IP routing chooses the path")),
            _ => return Err(Error::new(libc::ENOSYS, "there is no such option")),
        }?)
    }
}
