//! Many processes on one address and port.
#![allow(dead_code)]

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::alarm::Alarm;
use crate::socket::UdpSocket;
use crate::{Datagrams, Error, Link, QP_RANGE, Receiver, Sink};

pub(crate) struct Service {
    pub id: u32,
    pub address: Option<IpAddr>,
}

pub struct ServiceClaim(Service);

pub(crate) struct Members(u32);

impl Members {
    pub fn join(_: u16, _: bool, _: Arc<Alarm>) -> Result<Members, Error> {
        Ok(Members(fastrand::u32(1..1023) * QP_RANGE))
    }
    pub fn raw(&self) -> RawFd {
        -1
    }
    pub fn first_range(&self) -> u32 {
        self.0
    }
    pub fn claim_range(&self) -> Result<u32, Error> {
        Err(Error::NoQpRange)
    }
    pub fn claim_service(&self, service: Service, _: Option<&Link>) -> Result<ServiceClaim, Error> {
        Ok(ServiceClaim(service))
    }
    pub fn seat(&self, _: &[Arc<UdpSocket>]) {}
    pub fn settle(&self, _: &mut Receiver) {}
    pub fn serve(&self) {}
    pub fn deliver_forwarded(&self, _: &mut impl Sink) -> usize {
        0
    }
    pub fn sort(&self, _: &UdpSocket, datagrams: Datagrams<'_>, sink: &mut impl Sink) -> usize {
        sink.receive(datagrams);
        1
    }
}
