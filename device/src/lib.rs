//! A RoCEv2 RDMA device in userspace.
