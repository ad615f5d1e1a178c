//! Clients' snapshots. Each has a random name in the store, so that a client's name never touches the operator's.

use cinderbox_sandbox::{ErrorKind, SaveOptions};

use super::capacity::Lease;
use super::error::{FleetError, Result};
use super::records::{Defaults, SnapshotRecord};
use super::start::BASE;
use super::{Fleet, Slot};
use crate::{credentials, lock, log};

pub struct Snapshot {
    record: SnapshotRecord,
    _room: Lease,
}

impl Fleet {
    /// Returns its name in the store. It replaces any of a client's that has `name`.
    pub fn save(&self, slot: &Slot, name: Option<String>, keeps_memory: bool) -> Result<(String, SnapshotRecord)> {
        name.as_deref().map(|name| self.check_vacant(name)).transpose()?;
        let _turn = self.turn(slot)?;
        let running =
            slot.running().ok_or_else(|| FleetError::Conflict("the sandbox is paused; connect to it first".into()))?;
        let (room, stored) = (self.room_to_save()?, format!("api-{}", credentials::random::<10>()));
        let defaults = slot.record().defaults.clone();
        let record = SnapshotRecord { name, sandbox: slot.id.clone(), created_at: log::now(), defaults };
        self.records.snapshots.put(&stored, &record, true)?;
        let mut options = SaveOptions::default();
        options.disk_only = !keeps_memory;
        running.sandbox.save_with(&stored, &options).inspect_err(|_| self.records.snapshots.remove(&stored))?;
        self.shelve(stored.clone(), record.clone(), room)?;
        Ok((stored, record))
    }

    pub fn delete_snapshot(&self, id: &str) -> Result<()> {
        let missing = || FleetError::NotFound(format!("the snapshot {id:.100} was not found among those of clients"));
        Ok(self.unshelve(&self.find_snapshot(id).ok_or_else(missing)?.0)?)
    }

    /// With their names in the store.
    pub fn snapshots(&self) -> Vec<(String, SnapshotRecord)> {
        lock(&self.snapshots).iter().map(|(stored, snapshot)| (stored.clone(), snapshot.record.clone())).collect()
    }

    /// The name in the store and the defaults of the snapshot that a client calls `id`.
    pub(super) fn find_snapshot(&self, id: &str) -> Option<(String, Defaults)> {
        let snapshots = lock(&self.snapshots);
        let found = snapshots.iter().find(|(stored, it)| *stored == id || it.record.name.as_deref() == Some(id));
        found.map(|(stored, snapshot)| (stored.clone(), snapshot.record.defaults.clone()))
    }

    pub(super) fn recover_snapshots(&self) -> cinderbox_sandbox::Result<()> {
        let mut records = self.records.snapshots.load::<SnapshotRecord>()?;
        records.sort_by_key(|(_, record)| record.created_at);
        for (stored, record) in records {
            match self.has_snapshot(&stored) {
                true => self.shelve(stored, record, self.saved.occupy(0))?,
                false => self.records.snapshots.remove(&stored),
            }
        }
        Ok(())
    }

    /// A damaged one counts, so that a start can say what is wrong with it.
    pub(super) fn has_snapshot(&self, name: &str) -> bool {
        !self.store.snapshot(name).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    pub(super) fn remove_snapshot(&self, name: &str) -> cinderbox_sandbox::Result<()> {
        self.store
            .remove_snapshot(name)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    fn shelve(&self, stored: String, record: SnapshotRecord, room: Lease) -> cinderbox_sandbox::Result<()> {
        let mut snapshots = lock(&self.snapshots);
        let namesake = snapshots.iter().find(|(_, it)| record.name.is_some() && it.record.name == record.name);
        let replaced = namesake.map(|(stored, _)| stored.clone());
        replaced.iter().for_each(|stored| drop(snapshots.remove(stored)));
        snapshots.insert(stored, Snapshot { record, _room: room });
        drop(snapshots);
        replaced.map_or(Ok(()), |stored| self.unshelve(&stored))
    }

    fn unshelve(&self, stored: &str) -> cinderbox_sandbox::Result<()> {
        self.remove_snapshot(stored)?;
        self.records.snapshots.remove(stored);
        lock(&self.snapshots).remove(stored);
        Ok(())
    }

    fn check_vacant(&self, name: &str) -> Result<()> {
        let allowed =
            |(index, byte): (usize, u8)| byte.is_ascii_alphanumeric() || index > 0 && b"._-:/".contains(&byte);
        if name.len() > 128 || !name.bytes().enumerate().all(allowed) {
            return Err(FleetError::Invalid(
                "a snapshot's name is a letter or digit, and up to 127 of those and ._-:/".into(),
            ));
        }
        if self.template(name.split(':').next().unwrap_or(name)).is_ok() {
            return Err(FleetError::Conflict(format!(
                "{name} belongs to a template that was built; delete that first"
            )));
        }
        self.check_not_operators(name)
    }

    pub(super) fn check_not_operators(&self, name: &str) -> Result<()> {
        if name == BASE || self.store.image(name).is_ok() || self.store.snapshot(name).is_ok() {
            return Err(FleetError::Conflict(format!("{name} is the name of one of the operator's templates")));
        }
        Ok(())
    }
}
