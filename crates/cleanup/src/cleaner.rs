use std::{borrow::Cow, collections::HashSet, path::Path};

use proxyshift_dataplane::{Assessment, Object, Owned, Summary};
use proxyshift_kernel::{ipvs::VirtualServer, sysctl};
use proxyshift_model::{Mode, Observation, counted};
use proxyshift_rehearsal::needed_accepts;
use proxyshift_state::{Lock, StateDir};

use crate::{
    Error, Plan, Removal, Selection,
    authority::Choice,
    backup::Backup,
    cautions, flows, holders,
    journal::{Intent, Journal},
    remove,
};

/// How often a plan is made again because a neighbour changed something under it.
const ATTEMPTS: usize = 4;

/// Cleans and restores one node.
pub struct Cleaner<'a> {
    pub host_root: &'a Path,
    pub state: &'a StateDir,
    /// Called again before every change, since kube-proxy may restart at any moment.
    pub observe: &'a dyn Fn() -> Observation,
}

/// A cleanup that was carried out, and confirmed by reading the kernel again.
#[derive(Debug, Default)]
pub struct Cleanup {
    pub plan: Plan,
    /// `None` when there was nothing to remove.
    pub backup: Option<String>,
    pub conntrack_deleted: usize,
}

/// A plan, and what it was made from.
struct Planned {
    plan: Plan,
    assessment: Assessment,
    observation: Observation,
}

impl Cleaner<'_> {
    pub fn plan(&self, selection: &Selection) -> Result<Plan, Error> {
        Ok(self.plan_within(selection, None, &[])?.plan)
    }

    /// Repeating a cleanup that was interrupted continues it, under the same backup.
    pub fn apply(&self, lock: &Lock, selection: &Selection) -> Result<Cleanup, Error> {
        self.apply_sparing(lock, selection, &[])
    }

    /// `spared_servers` were found to be neighbours' while there was more to go by, such as the old `excludeCIDRs`.
    pub fn apply_sparing(
        &self,
        _lock: &Lock,
        selection: &Selection,
        spared_servers: &[VirtualServer],
    ) -> Result<Cleanup, Error> {
        let mut attempt = 1;
        let (planned, mut backup) = loop {
            let mut planned = self.plan_within(selection, None, spared_servers)?;
            match self.interrupted_backup(selection, &planned.plan) {
                // That restore had not begun.
                Some((Intent::Restore, _)) if planned.plan.remove.is_empty() => Journal::end(self.state)?,
                Some((_, backup)) => return self.journal_and_finish(selection, backup, planned),
                None => {}
            }
            if planned.plan.remove.is_empty() {
                if matches!(Journal::read(self.state), Err(proxyshift_state::Error::Damaged { .. })) {
                    Journal::end(self.state)?;
                }
                return Ok(Cleanup { plan: planned.plan, ..Cleanup::default() });
            }
            match Backup::take(&mut planned.assessment, planned.plan.clone(), sysctl::boot_id()?) {
                Err(Error::Changed(_)) if attempt < ATTEMPTS => attempt += 1,
                backup => break (planned, backup?),
            }
        };
        backup.save(self.state)?;
        self.journal_and_finish(selection, backup, planned)
    }

    fn journal_and_finish(
        &self,
        selection: &Selection,
        mut backup: Backup,
        planned: Planned,
    ) -> Result<Cleanup, Error> {
        backup.archive = Default::default();
        let intent = Intent::Cleanup(selection.clone());
        Journal { boot_id: backup.boot_id.clone(), backup: backup.id.clone(), intent }.begin(self.state)?;
        self.finish(selection, backup, planned)
    }

    /// The backup of an unfinished cleanup of the same modes, or of an unfinished restore that this
    /// undoes, if it has all that `plan` removes. A new one would hold only half.
    fn interrupted_backup(&self, selection: &Selection, plan: &Plan) -> Option<(Intent, Backup)> {
        let journal = Journal::read(self.state).ok()??;
        let is_other =
            matches!(&journal.intent, Intent::Cleanup(earlier) if earlier.modes != selection.modes);
        let backup = (!is_other && journal.boot_id == sysctl::boot_id().ok()?)
            .then(|| Backup::load(self.state, Some(&journal.backup)))?
            .ok()?;
        let is_asked =
            |removal: &Removal| selection.modes.is_empty() || selection.modes.contains(&removal.mode);
        let is_same = journal.intent != Intent::Restore || backup.plan.remove.iter().all(is_asked);
        (is_same && keys(plan).is_subset(&keys(&backup.plan))).then_some((journal.intent, backup))
    }

    /// What a crash left unfinished, in words. A reboot leaves nothing.
    pub fn interrupted(&self) -> Option<String> {
        match Journal::read(self.state) {
            Ok(Some(journal)) if sysctl::boot_id().is_ok_and(|now| now != journal.boot_id) => None,
            Ok(journal) => journal.map(|Journal { backup, intent, .. }| match intent {
                Intent::Cleanup(_) => {
                    format!("a cleanup was interrupted: run it again, or restore backup {backup}")
                }
                Intent::Restore => format!("the restore of backup {backup} was interrupted: run it again"),
            }),
            Err(error) => Some(error.to_string()),
        }
    }

    /// Finishes the cleanup or restore that a crash interrupted, and says what it did. An error
    /// leaves the journal for a later try.
    pub fn recover(&self, lock: &Lock) -> Result<Option<String>, Error> {
        let dropped = |why: String| {
            Journal::end(self.state).map(|()| Some(format!("dropped an unfinished change: {why}")))
        };
        let journal = match Journal::read(self.state) {
            // Every step leaves the kernel in a state that a new plan can start from.
            Err(error @ proxyshift_state::Error::Damaged { .. }) => return dropped(error.to_string()),
            Ok(None) => return Ok(None),
            Ok(Some(journal)) if journal.boot_id != sysctl::boot_id()? => {
                return dropped("the node has rebooted".into());
            }
            Ok(Some(journal)) => journal,
            Err(error) => return Err(error.into()),
        };
        let is_settled = (self.observe)().proxy().is_some_and(|proxy| proxy.sync.latest().is_some());
        let finished = match journal.intent {
            Intent::Restore => self.restore(lock, Some(&journal.backup)).map(|_| "restore".to_owned()),
            Intent::Cleanup(asked) => Backup::load(self.state, Some(&journal.backup)).and_then(|backup| {
                // A person's word, or a standby's, held for that moment only.
                let selection = Selection { without_proxy: false, behind_standby: false, ..asked };
                let planned = self.plan_within(&selection, Some(&backup.plan), &[])?;
                let removed = self.finish(&selection, backup, planned)?.plan.remove.len();
                Ok(format!("cleanup of {}", counted(removed, "object")))
            }),
        };
        match finished {
            Ok(what) => Ok(Some(format!("finished the interrupted {what} (backup {})", journal.backup))),
            Err(error @ (Error::Refused(_) | Error::Unchecked(_))) if !is_settled => Err(error),
            // Without its journal, the next try would put the rest in a backup of its own.
            Err(error @ Error::Incomplete { .. }) => Err(error),
            Err(error) => dropped(error.to_string()),
        }
    }

    /// Removes and reads again, until nothing in the backup's plan is left that can go.
    fn finish(&self, selection: &Selection, backup: Backup, mut planned: Planned) -> Result<Cleanup, Error> {
        let mut run = || {
            let (mut attempts, mut last_error) = (0, None);
            while let Some(left) = planned.plan.remove.first() {
                attempts += 1;
                if attempts > ATTEMPTS {
                    return Err(last_error.unwrap_or_else(|| Error::Unconfirmed(left.object.to_string())));
                }
                if identity(&(self.observe)()) == identity(&planned.observation) {
                    last_error = remove::execute(&planned.assessment.snapshot, &planned.plan, &backup).err();
                }
                planned.assessment.snapshot = Default::default();
                planned = self.plan_within(selection, Some(&backup.plan), &[])?;
            }
            match selection.behind_standby {
                // The flows are the standby's now, and it is none of kube-proxy's planes.
                true => Ok(0),
                false => flows::delete_misdirected(&mut planned.assessment, &backup.plan.frontends),
            }
        };
        let conntrack_deleted =
            run().map_err(|cause| Error::Incomplete { backup: backup.id.clone(), cause: Box::new(cause) })?;
        Journal::end(self.state)?;

        let mut plan = backup.plan;
        let present: HashSet<_> =
            planned.assessment.owned.iter().map(|owned| key(owned.mode, &owned.object)).collect();
        plan.remove.retain(|removal| !present.contains(&key(removal.mode, &removal.object)));
        let known: HashSet<_> = plan.keep.iter().map(|kept| key(kept.mode, &kept.object)).collect();
        let news = planned.plan.keep.iter().filter(|kept| !known.contains(&key(kept.mode, &kept.object)));
        let news: Vec<_> = news.cloned().collect();
        plan.keep.extend(news);
        tracing::info!(
            backup = backup.id,
            removed = plan.remove.len(),
            kept = plan.keep.len(),
            conntrack_deleted,
            "cleaned up"
        );
        Ok(Cleanup { plan, backup: Some(backup.id), conntrack_deleted })
    }

    /// With `limit`, plans only objects that are in it, and so in a backup.
    fn plan_within(
        &self,
        selection: &Selection,
        limit: Option<&Plan>,
        spared_servers: &[VirtualServer],
    ) -> Result<Planned, Error> {
        let observation = (self.observe)();
        let snapshot = proxyshift_kernel::Snapshot::read(self.host_root, &Summary);
        let mut assessment = Assessment::of(snapshot, &observation, &selection.exclude_cidrs);
        selection.authorize(&observation, &assessment)?;

        let (limit, is_covered) = (limit.map(keys), selection.is_covered(&assessment));
        let spared: HashSet<_> =
            spared_servers.iter().map(|server| Object::VirtualServer { listener: server.listener }).collect();
        let choose = |assessment: &Assessment, owned: &Owned| match &limit {
            _ if spared.contains(&owned.object) => Choice::Leave,
            Some(limit) if !limit.contains(&key(owned.mode, &owned.object)) => Choice::Leave,
            _ => selection.choose(assessment, is_covered, owned),
        };
        let taken = assessment.owned.iter().filter(|owned| choose(&assessment, owned) == Choice::Take);
        for (table, roots) in
            holders::staying_chains(&assessment.snapshot, &taken.map(|owned| &owned.object).collect())
        {
            assessment.snapshot.load_reachable(&table, roots, &Summary)?;
        }
        let going = assessment.owned.iter().filter(|owned| choose(&assessment, owned) == Choice::Take);
        // A kube-proxy that has not synced says nothing of which flows the node has.
        let needed = needed_accepts(
            self.host_root,
            if is_covered { &Observation::Absent } else { &observation },
            &assessment.snapshot,
            going.map(|owned| &owned.object),
        );
        let mut plan = Plan::make(&assessment, needed, &|owned| choose(&assessment, owned));
        plan.cautions = cautions::find(&assessment, &plan);
        Ok(Planned { plan, assessment, observation })
    }
}

fn keys(plan: &Plan) -> HashSet<(Mode, Cow<'_, Object>)> {
    plan.remove.iter().map(|Removal { mode, object }| key(*mode, object)).collect()
}

/// Names an object across readings: a jump's handle changes with its position in iptables-legacy.
fn key(mode: Mode, object: &Object) -> (Mode, Cow<'_, Object>) {
    let mut object = Cow::Borrowed(object);
    if matches!(*object, Object::Jump { .. })
        && let Object::Jump { handle, .. } = object.to_mut()
    {
        *handle = 0;
    }
    (mode, object)
}

fn identity(observation: &Observation) -> (bool, Option<Mode>, Option<(i32, u64)>) {
    let process = observation.proxy().and_then(|proxy| proxy.process.as_ref());
    (
        *observation == Observation::Absent,
        observation.running_mode(),
        process.map(|process| (process.pid, process.start_ticks)),
    )
}
