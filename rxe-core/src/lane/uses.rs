//! Which QPs use which regions and CQs, so that strict mode need not search them all.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::qp::Qp;
use crate::{Cq, Lkey, Qpn, Sge, Srq};

/// Pairs of a QP and an object that it uses, which can be found from either side.
#[derive(Default)]
struct Relation {
    by_object: BTreeSet<(usize, Qpn)>,
    by_qp: BTreeSet<(Qpn, usize)>,
}

impl Relation {
    fn insert(&mut self, qpn: Qpn, object: usize) {
        self.by_object.insert((object, qpn));
        self.by_qp.insert((qpn, object));
    }

    fn remove_qp(&mut self, qpn: Qpn) {
        for (_, object) in self.by_qp.extract_if((qpn, 0)..=(qpn, usize::MAX), |_| true) {
            self.by_object.remove(&(object, qpn));
        }
    }

    /// Removes an object, and returns the QPs that used it.
    fn remove_object(&mut self, object: usize) -> Vec<Qpn> {
        let pairs = self.by_object.extract_if((object, Qpn::new(0))..=(object, Qpn::MULTICAST), |_| true);
        pairs.map(|(_, qpn)| qpn).inspect(|&qpn| _ = self.by_qp.remove(&(qpn, object))).collect()
    }

    /// Returns one QP for each object.
    fn first_users(&self) -> impl Iterator<Item = Qpn> {
        let from = |object| self.by_object.range((object, Qpn::new(0))..).next();
        std::iter::successors(from(0), move |(object, _)| from(object + 1)).map(|&(_, qpn)| qpn)
    }
}

#[derive(Default)]
pub(crate) struct Uses {
    regions: Relation,
    cqs: Relation,
    srqs: Relation,
}

impl Uses {
    pub fn add(&mut self, qp: &Qp) {
        let qpn = qp.context().qpn;
        qp.cqs().for_each(|cq| self.cqs.insert(qpn, Arc::as_ptr(cq).addr()));
        if let Some(srq) = qp.srq() {
            self.srqs.insert(qpn, Arc::<Srq>::as_ptr(srq).addr());
        }
    }

    pub fn remove(&mut self, qpn: Qpn) {
        self.regions.remove_qp(qpn);
        self.cqs.remove_qp(qpn);
        self.srqs.remove_qp(qpn);
    }

    pub fn posted(&mut self, qpn: Qpn, sges: &[Sge]) {
        sges.iter().for_each(|sge| self.regions.insert(qpn, sge.lkey.0 as usize));
    }

    /// Returns the QPs that have ever posted with `key`, and one QP for each SRQ.
    pub fn deregistered(&mut self, key: Lkey) -> Vec<Qpn> {
        self.regions.remove_object(key.0 as usize).into_iter().chain(self.srqs.first_users()).collect()
    }

    /// Returns the QPs that complete on `cq`, and forgets them so that each fails only once.
    pub fn overrun(&mut self, cq: &Arc<Cq>) -> Vec<Qpn> {
        self.cqs.remove_object(Arc::as_ptr(cq).addr())
    }
}
