use std::collections::{BTreeMap, BTreeSet};

use proxyshift_dataplane::{Assessment, Object, Owned, Plane};
use proxyshift_kernel::ipvs::Listener;
use proxyshift_model::{Frontend, Mode, ObjectKind};
use serde::{Deserialize, Serialize};

use crate::{authority::Choice, holders};

/// What a cleanup removes, in order, and what it has to keep. The preview, the backup and the
/// removal all use this one value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub remove: Vec<Removal>,
    pub keep: Vec<Kept>,
    /// What the removed objects listen to. Conntrack entries for these are looked at afterwards.
    pub frontends: BTreeSet<Frontend>,
    /// What works only through the removed objects, and so ends with them.
    pub cautions: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    pub mode: Mode,
    #[serde(flatten)]
    pub object: Object,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    pub mode: Mode,
    #[serde(flatten)]
    pub object: Object,
    pub reason: String,
}

impl Plan {
    /// Every chain that a staying rule leads to must have been read.
    pub(crate) fn make(
        assessment: &Assessment,
        needed: BTreeMap<Object, String>,
        choose: &dyn Fn(&Owned) -> Choice,
    ) -> Plan {
        let chosen = |choice| assessment.owned.iter().filter(move |owned| choose(owned) == choice);
        let candidates: BTreeSet<&Object> = chosen(Choice::Take).map(|owned| &owned.object).collect();
        let mut reasons = holders::find(assessment, &candidates, needed);

        let mut plan = Plan::default();
        for Owned { mode, object, .. } in chosen(Choice::Take).cloned() {
            match reasons.remove(&object) {
                Some(reason) => plan.keep.push(Kept { mode, object, reason }),
                None => plan.remove.push(Removal { mode, object }),
            }
        }
        for Owned { mode, object, .. } in chosen(Choice::TooEarly).cloned() {
            let family = object.family().map_or("both IP families", |family| family.as_str());
            plan.keep.push(Kept {
                mode,
                object,
                reason: format!("the running kube-proxy has not taken over {family}"),
            });
        }
        plan.remove.sort_by_key(|removal| stage(removal.object.kind()));
        let in_rules = plan.planes().into_iter().filter(|plane| plane.mode != Mode::Ipvs);
        plan.frontends = in_rules.flat_map(|plane| assessment.frontends(plane)).collect();
        let listeners: Vec<_> = plan.listeners().collect();
        plan.frontends.extend(listeners.into_iter().filter_map(|listener| match listener {
            Listener::Address(protocol, address) => Some(Frontend::at(address, protocol)),
            Listener::Mark(..) => None,
        }));
        plan
    }

    /// The planes that lose rules.
    pub(crate) fn planes(&self) -> BTreeSet<Plane> {
        (self.remove.iter())
            .filter_map(|Removal { mode, object }| {
                Some(Plane { mode: *mode, backend: object.table()?.backend, family: object.family()? })
            })
            .collect()
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = Listener> {
        self.objects().filter_map(|object| {
            if let Object::VirtualServer { listener } = object { Some(*listener) } else { None }
        })
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.remove.iter().map(|removal| &removal.object)
    }

    /// One line for each reason, the rarest first: those name the holders, and the rest follow from them.
    pub fn kept_lines(&self) -> Vec<String> {
        let mut by_reason: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for kept in &self.keep {
            by_reason.entry((kept.object.place(), &kept.reason)).or_default().push(&kept.object);
        }
        let mut groups: Vec<_> = by_reason.into_iter().collect();
        groups.sort_by_key(|(_, objects)| (objects.len(), objects[0].kind()));
        let line = |((_, reason), objects): ((_, &String), Vec<_>)| match &objects[..] {
            [first, _, ..] => format!("{first}, and {} more: {reason}", objects.len() - 1),
            _ => objects.iter().map(|object| format!("{object}: {reason}")).collect(),
        };
        groups.into_iter().map(line).collect()
    }

    /// How many objects of each kind go, by mode and place.
    pub fn totals(&self) -> BTreeMap<(Mode, &'static str), BTreeMap<ObjectKind, usize>> {
        let mut totals: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for Removal { mode, object } in &self.remove {
            *totals.entry((*mode, object.place())).or_default().entry(object.kind()).or_default() += 1;
        }
        totals
    }
}

/// Virtual servers go first: rules guard them, and addresses and sets prove that they are kube-proxy's.
fn stage(kind: ObjectKind) -> u8 {
    match kind {
        ObjectKind::VirtualServer => 0,
        ObjectKind::Address => 1,
        ObjectKind::Link => 2,
        ObjectKind::Jump => 3,
        ObjectKind::Chain | ObjectKind::Table => 4,
        ObjectKind::Ipset | ObjectKind::Nfacct => 5,
    }
}
