//! Joining and leaving multicast groups.

use std::ffi::c_void;

use libc::sockaddr;
use urxe::cm::QKEY;
use urxe::verbs::AddressVector;

use super::address;
use super::event::Local;
use super::id::{CmId, IdPointer};
use super::sys::*;
use crate::boundary::{Error, MinusOne, Required, Result, ensure, ensure_known};

#[derive(Clone, Copy, PartialEq)]
pub struct Membership {
    vector: AddressVector,
    receives: bool,
    /// The program's pointer, which comes back as the event's private data.
    context: usize,
}

impl Membership {
    pub fn parameters(&self) -> rdma_ud_param {
        let (private_data, ah_attr) = (self.context as *const u8, self.vector.into());
        rdma_ud_param { private_data, private_data_len: 0, ah_attr, qp_num: 0xff_ffff, qkey: QKEY }
    }

    /// Attaches the id's QP to the group. This runs when the program takes the join event, by which time it
    /// may have created a QP, or left the group.
    pub fn attach(&self, id: &CmId) -> Result<()> {
        let is_wanted = self.receives && id.state().groups.contains(self);
        id.with_qp(|qp| {
            Ok(qp.filter(|_| is_wanted).map_or(Ok(()), |qp| qp.attach(self.vector.destination))?)
        })
    }
}

fn join(id: &CmId, group: *const sockaddr, receives: bool, context: *mut c_void) -> Result<()> {
    let vector = id.id.multicast_vector(address::read(group)?.ip())?;
    let membership = Membership { vector, receives, context: context as usize };
    id.state().groups.push(membership);
    id.post(Local::Joined(membership))
}

completing! {
    fn rdma_join_multicast(id, group: *const sockaddr, context: *mut c_void) {
        join(id, group, true, context)
    }

    fn rdma_join_multicast_ex(id, attr: Option<&rdma_cm_join_mc_attr_ex>, context: *mut c_void) {
        let &rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } = attr.required()?;
        let needed = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        ensure_known(comp_mask, needed, "comp_mask")?;
        ensure(comp_mask == needed, "comp_mask must give the address and the flags")?;
        ensure(join_flags <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, "there is no such way to join")?;
        join(id, addr, join_flags == RDMA_MC_JOIN_FLAG_FULLMEMBER, context)
    }
}

exports! {
    fn rdma_leave_multicast(id: IdPointer, group: *const sockaddr) -> MinusOne {
        let (id, group) = (id.get()?, address::read(group)?.ip().to_canonical());
        let left = id.state().groups.extract_if(.., |joined| joined.vector.destination == group).next();
        let left = left.ok_or_else(|| Error::new(libc::EADDRNOTAVAIL, format!("the id has not joined {group}")))?;
        // This fails only if the QP was never attached.
        let _ = id.with_qp(|qp| Ok(qp.filter(|_| left.receives).map(|qp| qp.detach(group))));
        Ok(())
    }
}
